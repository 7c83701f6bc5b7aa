"""What the commands share: their options, and how they show progress and results. rich is imported only if used."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from numbers import Number
from typing import Annotated, Any, TypeVar

import typer

from lahar.graphs.errors import InputError
from lahar.scheduler.diagnostics.printable import printable

T = TypeVar("T")


def size(text: str) -> int:
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):  # Lahar's messages write bytes so.
        return int(text.replace(",", ""))
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def by_name(option: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Collects the values of a repeated NAME=VALUE option, and refuses two different values for one name."""
    values: dict[str, T] = {}
    for name, value in pairs:
        if values.setdefault(name, value) != value:
            raise InputError(f"{option} gives {name!r} two different values")
    return values


def _device(text: str) -> str | int:
    return int(text) if text.isdecimal() else text.lower()


ModelArgument = Annotated[str, typer.Argument(help="An ONNX or .lahar file, or hf://owner/repo/file.")]
Inputs = Annotated[list[str] | None, typer.Option("-i", "--input", help="FILE.npz or NAME=FILE.npy.")]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1x128", help="The shape of an input that is made up.")
]
Device = Annotated[
    Any, typer.Option(parser=_device, metavar="DEVICE", help="auto, vulkan, host, an index or part of a name.")
]
Devices = Annotated[
    list[str] | None,
    typer.Option("--device", parser=_device, metavar="DEVICE", help="As elsewhere, or all. Repeat it for several."),
]
Operators = Annotated[
    list[str] | None,
    typer.Option("--operator", metavar="NAME=MODULE:FUNCTION", help="A function of yours that builds an operator."),
]
AllowKernels = Annotated[bool, typer.Option("--allow-kernels", help="Trust the SPIR-V that the model holds.")]
StreamWeights = Annotated[
    bool, typer.Option("--stream-weights", help="Copy in, for each run, weights that do not fit.")
]
Precision = Annotated[str, typer.Option(parser=str.lower, metavar="PRECISION", help="fp32 or fp16.")]
Quantize = Annotated[
    str | None,
    typer.Option(parser=str.lower, metavar="HOW", help="int4 or none. By default int4, but none for embeddings."),
]
MemoryLimit = Annotated[int | None, typer.Option(parser=size, metavar="SIZE", help="Such as 512MiB.")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """A spinner, which shows what the library logs of a long compile. Without a terminal, that comes as lines."""
    if not sys.stderr.isatty():
        with progress_in_lines():
            yield
        return
    from rich.console import Console
    from rich.text import Text

    with (
        Console(stderr=True).status(doing) as status,
        _showing_progress(lambda x: status.update(Text(f"{doing}: {x}"))),
    ):
        yield


def progress_in_lines() -> AbstractContextManager[None]:
    return _showing_progress(lambda line: print(line, file=sys.stderr))


@contextmanager
def _showing_progress(show: Callable[[str], None]) -> Iterator[None]:
    logger, handler = logging.getLogger("lahar.progress"), logging.Handler()
    handler.emit = lambda record: show(record.getMessage())  # type: ignore[method-assign]
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def say(line: str) -> None:
    print(printable(line))


def report(rows: list[dict[str, Any]], as_json: bool = False, *, title: str = "") -> None:
    if as_json:
        print(json.dumps(rows))
        return
    from rich.console import Console, Group, JustifyMethod
    from rich.table import Table

    table = Table(box=None)
    for heading, cell in rows[0].items() if rows else ():
        justify: JustifyMethod = "right" if isinstance(cell, Number) else "left"
        table.add_column(heading.replace("_", " "), overflow="fold", justify=justify)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row.values()))
    Console(markup=False, emoji=False, highlight=False).print(Group(title, table, "") if title else table)


def in_units(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"


def shapes_in_words(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "no inputs"
