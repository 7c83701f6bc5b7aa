"""Autotuning results: the kernel configs that `lahar tune` found fastest, stored for each device and driver."""

import json
from collections.abc import Mapping

from lahar.graphs.cache import disk
from lahar.graphs.ir.target import Target


def winners(target: Target) -> dict[str, str]:
    """Maps each tuned case (a step's form and rough sizes) to the name of its fastest kernel config."""
    return disk.load("tuning", _key(target), lambda data: dict(json.loads(bytes(data)).items())) or {}


def add_winners(target: Target, found: Mapping[str, str]) -> None:
    """Merges new results into those that are stored."""
    disk.write("tuning", _key(target), json.dumps(winners(target) | dict(found)).encode())


def _key(target: Target) -> str:
    return f"{target.identity}, {target.family}"
