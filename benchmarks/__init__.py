"""Lahar beside its peers. Run it with `./dev bench`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
