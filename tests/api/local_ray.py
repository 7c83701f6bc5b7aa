"""The one way in which tests start Ray. Left to itself, it probes cloud metadata addresses and a public DNS address."""

import os
import textwrap

from tests.answers import printed_by

START = """
import ray
ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", num_cpus=3, object_store_memory=200 << 20)
"""


def on_local_ray(script, *arguments, home):
    """Runs a script in a new process, in which Ray has been started on loopback."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    prompt = {"RAY_worker_niceness": "0"}  # Or its workers starve beside other tests.
    return printed_by(START + textwrap.dedent(script), *arguments, env=os.environ | quiet | prompt)
