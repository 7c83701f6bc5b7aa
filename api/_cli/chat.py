"""The command `lahar chat`."""

from __future__ import annotations

import io
import re
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lahar._cli.terminal import Device, MemoryLimit, Precision, Quantize, StreamWeights, progress
from lahar.graphs.errors import InputError, OutOfMemoryError
from lahar.scheduler.diagnostics.printable import printable

if TYPE_CHECKING:
    from lahar.text import TextModel

_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_TO_CONFIRM = 1


def chat(
    model: Annotated[str, typer.Argument(help="A repository on the hub, such as owner/repo, or a folder.")],
    prompt: Annotated[str | None, typer.Option(help="Print the reply to this message, and leave.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in a reply.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Choose among this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Choose among tokens with this probability in all.")] = None,
    min_p: Annotated[float | None, typer.Option(help="The least probability, as a share of the highest.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, it discourages repeats.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same replies.")] = None,
    quantize: Quantize = None,
    device: Device = "auto",
    memory_limit: MemoryLimit = None,
    stream_weights: StreamWeights = False,
    precision: Precision = "fp32",
) -> None:
    """Chat with a language model. Each line is a message. Sampling follows the model's own defaults."""
    from lahar.text._model import load, require_text_extra
    from lahar.text._options import Options
    from lahar.text._repository import find

    require_text_extra()
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"min_p": min_p, "repetition_penalty": repetition_penalty, "seed": seed}
    Options(**options)  # A mistake shows before the download.
    running = {"memory_limit": memory_limit, "stream_weights": stream_weights, "precision": precision}
    with progress("Loading"):
        if not find(model).is_decoder:
            raise InputError(f"{model!r} embeds text, and cannot chat. Try `lahar serve embed={model}`.")
        loaded = load(model, quantize=quantize, device=device, **running)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    with loaded:
        interrupts = _Interrupts()
        conversation = _Conversation(loaded, system, options, interrupts)
        if prompt is not None:
            conversation.reply_to(prompt)
        elif not _converse(conversation, interrupts):
            raise typer.Exit(1)


class _Conversation:
    def __init__(self, model: TextModel, system: str | None, options: dict[str, Any], interrupts: _Interrupts) -> None:
        self._model, self._options, self._interrupts = model, options, interrupts
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[tuple[str, list[str]]] = []
        """Each message of the user's, and the pieces of its reply."""

    def reply_to(self, message: str) -> None:
        """Prints the reply as it is made. If it is interrupted, what was printed stays in the conversation."""
        with ExitStack() as cleanup:
            try:
                pieces = self._begin(message, cleanup)
            except KeyboardInterrupt:
                print(flush=True)  # Even an empty reply ends its line, where a terminal has shown ^C.
                raise
            self._turns.append((message, said := []))
            cleanup.callback(print, flush=True)
            with self._interrupts.allowed():
                for piece in pieces:
                    said.append(piece)
                    print(_harmless(piece) if sys.stdout.isatty() else piece, end="", flush=True)
                    self._interrupts.raise_pending()

    def _begin(self, message: str, cleanup: ExitStack) -> Iterator[str]:
        """Returns the pieces of the reply. While the turns leave no room for it, it forgets the older half of them."""
        from lahar.text._options import ContextFullError

        turns, outgrown = self._turns, ""
        while True:
            past = [x for asked, said in turns for x in (("user", asked), ("assistant", "".join(said)))]
            messages = [{"role": role, "content": content} for role, content in (*past, ("user", message))]
            try:
                pieces = cleanup.enter_context(closing(self._model.chat(self._system + messages, **self._options)))
                with progress("Reading"), self._interrupts.allowed():
                    first = next(pieces, "")
                break
            except (ContextFullError, OutOfMemoryError) as error:
                if not turns:
                    raise
                outgrown = "the model's context" if isinstance(error, InputError) else "the memory limit"
                turns = turns[(len(turns) + 1) // 2 :]
        if outgrown:
            kept = f"{len(turns)} of its {len(self._turns)} turns"
            _note(f"The conversation has outgrown {outgrown}, so it goes on with the last {kept}.")
        self._turns = turns
        return chain([first], pieces)


def _converse(conversation: _Conversation, interrupts: _Interrupts) -> bool:
    """Replies to each line of standard input. Returns False if that is no terminal, and some line got no reply."""
    is_typed, all_answered = sys.stdin.isatty(), True
    if is_typed:
        with suppress(ImportError):  # Windows has none, and its console edits lines itself.
            import readline  # noqa: F401
        _note("Ctrl-C stops a reply. Ctrl-D or /bye leaves.")
    with interrupts.handled():
        while True:
            line, interrupts.is_pending = None, False
            try:
                with interrupts.allowed():
                    line = _read_line(is_typed)
                if line in (None, "/bye"):
                    return all_answered or is_typed
                if line:
                    conversation.reply_to(line)
            except InputError as error:
                all_answered = False
                _note(printable(f"That message is left out: {error}"))
            except OutOfMemoryError as error:
                all_answered = False
                _note(printable(f"That reply could not be finished: {error}"))
            except KeyboardInterrupt:
                if not is_typed and (line is None or interrupts.is_repeated):
                    raise
                if line is None:
                    _note("\nCtrl-D or /bye leaves.")


def _read_line(is_typed: bool) -> str | None:
    """Returns None at the end of the input. Only replies go to a standard output that is redirected."""
    if is_typed and not sys.stdout.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    try:
        return input("> " if is_typed and sys.stdout.isatty() else "").removeprefix("\ufeff").strip()
    except EOFError:
        if is_typed:
            _note("")
        return None


class _Interrupts:
    """Ctrl-C raises only in an `allowed` block, and once, so it cannot leave a spinner or a cleanup half done.

    It stays pending until it is dealt with, since it may come between blocks, or in a finalizer, which drops errors.
    """

    def __init__(self) -> None:
        self.is_pending = False
        self._is_allowed, self._times = False, (-float("inf"), -float("inf"))

    @property
    def is_repeated(self) -> bool:
        return self._times[1] - self._times[0] < _SECONDS_TO_CONFIRM

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Stands in for the command line's own handler, which ends the process."""
        usual = signal.signal(signal.SIGINT, self._interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            self.raise_pending()
            yield
        finally:
            self._is_allowed = False

    def raise_pending(self) -> None:
        if self.is_pending:
            self._is_allowed = False
            raise KeyboardInterrupt

    def _interrupt(self, *_: object) -> None:
        self.is_pending, self._times = True, (self._times[1], time.monotonic())
        if self._is_allowed:
            self.raise_pending()


def _harmless(text: str) -> str:
    """Spells out the control codes with which a reply could drive a terminal. Tabs and line breaks stay."""
    return _CONTROL_CODE.sub(lambda match: "" if match[0] == "\r" else printable(match[0]), text)


def _note(line: str) -> None:
    print(line, file=sys.stderr)
