"""The back end's options, and the engines that compiled functions share."""

import inspect
import threading
from collections.abc import Mapping
from typing import Any

from lahar._runner import Runner, runner_on
from lahar._thread import EngineThread
from lahar.graphs.errors import InputError
from lahar.graphs.model.builder import GraphBuilder
from lahar.graphs.model.graph import Graph

_OF_THE_ENGINE = ("device", "workers", "memory_limit", "resident_limit")

ENGINES: dict[str, EngineThread] = {}
"""By the device and the limits. They stay open until the process ends."""

_opening = threading.Lock()


class Options:
    """Those of `Runner`, and `fallback`."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        _, *parameters = inspect.signature(Runner).parameters.values()
        defaults = {x.name: x.default for x in parameters} | {"fallback": True}
        if unknown := given.keys() - defaults.keys():
            raise InputError(f"there is no option {min(unknown, key=str)!r}. The options are {list(defaults)}.")
        self._of_the_model = defaults | dict(given)
        self.fallback = bool(self._of_the_model.pop("fallback"))
        of_the_engine = {name: self._of_the_model.pop(name) for name in _OF_THE_ENGINE}
        with _opening:
            if (key := repr(of_the_engine)) not in ENGINES:
                ENGINES[key] = EngineThread(**of_the_engine, queues=self._of_the_model["queues"])
                ENGINES[key].add_user(key)
        self.engine = ENGINES[key]
        if not self.engine.is_forked_copy:
            b = GraphBuilder()  # Loading any graph checks the options, whose errors must not look like a graph's.
            self.load(b.build({"y": b.input("x", "float32", ())})).close()

    def load(self, graph: Graph) -> Runner:
        return runner_on(self.engine, graph, **self._of_the_model)
