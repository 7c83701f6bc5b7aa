"""A child process that parses and writes large JSON, so that the server goes on answering meanwhile.

A thread would not do: `json.loads` and `json.dumps` hold the GIL from start to end.
"""

import gc
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import trio

from lahar.graphs.errors import InputError, LaharError

T = TypeVar("T")


class JsonWorker:
    """Makes one call at a time. The child starts at the first, and exits once its standard input is closed."""

    def __init__(self) -> None:
        self._turn = trio.CapacityLimiter(1)
        self._child: subprocess.Popen[bytes] | None = None

    async def call(self, function: Callable[[], T]) -> T:
        """`function` and its result are pickled."""
        result: T | InputError = await trio.to_thread.run_sync(self._exchange, function, limiter=self._turn)
        if isinstance(result, InputError):
            raise result
        return result

    def _exchange(self, function: Callable[[], T]) -> Any:
        if self._child is None or self._child.poll() is not None:
            # In a session of its own it misses Ctrl-C, after which the server still finishes what it has accepted.
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
            self._stop = weakref.finalize(self, _stop, self._child)
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump(function, self._child.stdin, pickle.HIGHEST_PROTOCOL)
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self._stop()
            raise LaharError("the process that handles large JSON was lost, perhaps for want of memory") from error


def _stop(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), child:
        child.kill()


def _answer() -> None:
    try:
        result = pickle.load(sys.stdin.buffer)()
    except InputError as error:
        result = type(error)(*error.args)  # Without its traceback, which holds all that was parsed.
    pickle.dump(result, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    gc.disable()  # JSON has no cycles, and searching millions of lists for them takes longer than parsing.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The server has gone.
        while True:
            _answer()
            gc.collect()
