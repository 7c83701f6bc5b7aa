"""What Dynamo calls, with each graph that it has captured."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch._guards import CompileContext
from torch.fx import GraphModule

from lahar.graphs.collector import importing
from lahar.graphs.errors import LaharError


class Backend:
    __name__ = "lahar"

    def __init__(self) -> None:
        self._warned: set[tuple[int, str]] = set()

    def __call__(
        self, module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] = {}, mode: str | None = None
    ) -> Callable[..., Any]:
        """`mode` chooses among Inductor's settings, and means nothing here."""
        with importing():  # With PyTorch loaded, one full collection takes as long as these imports do.
            from lahar._torch.compiled import Compiled
            from lahar._torch.options import Options

        frame = getattr(CompileContext.current_compile_id(), "frame_id", 0)

        def warn(reason: str) -> None:
            if (frame, reason) not in self._warned:
                self._warned.add((frame, reason))
                warnings.warn(f"Lahar leaves this to PyTorch: {reason}", stacklevel=2)

        try:
            return Compiled(module, examples, Options(options), warn)
        except LaharError as error:
            return _raising(type(error), str(error))

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        self._warned.clear()


backend = Backend()


def _raising(kind: type[LaharError], message: str) -> Callable[..., NoReturn]:
    """Dynamo would wrap an error of the back end's in its own, so that is raised by the call instead."""

    def fail(*arguments: Any) -> NoReturn:
        raise kind(message)

    return fail
