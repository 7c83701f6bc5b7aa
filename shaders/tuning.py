"""The kernels that `lahar tune` found fastest, kept for each device and driver."""

import json
from collections.abc import Mapping

from lahar.graphs.target import Target
from lahar.shaders import disk


def winners(target: Target) -> dict[str, str]:
    """The name of a design for each case that has been tuned."""
    table: dict[str, str] = json.loads(disk.read("tuning", _key(target)) or "{}")
    return table


def add_winners(target: Target, found: Mapping[str, str]) -> None:
    disk.write("tuning", _key(target), json.dumps(winners(target) | dict(found)).encode())


def _key(target: Target) -> str:
    return f"{target.identity}, {target.family}"
