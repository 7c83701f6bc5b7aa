"""What the commands share: their options, and how they show progress and results."""

import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from numbers import Number
from typing import Annotated, Any

import typer
from rich.console import Console, Group, JustifyMethod
from rich.table import Table

from lahar.scheduler.profiling.text import printable


def size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _device(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


ModelArgument = Annotated[str, typer.Argument(help="An ONNX or .lahar file, or hf://owner/repo/file.")]
Inputs = Annotated[list[str] | None, typer.Option("-i", "--input", help="FILE.npz or NAME=FILE.npy.")]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1x128", help="The shape of an input that is made up.")
]
Device = Annotated[
    Any, typer.Option(parser=_device, metavar="DEVICE", help="auto, vulkan, host, an index or part of a name.")
]
Precision = Annotated[str, typer.Option(help="fp32 or fp16.")]
MemoryLimit = Annotated[int | None, typer.Option(parser=size, metavar="SIZE", help="Such as 512MiB.")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


def progress(doing: str) -> AbstractContextManager[object]:
    return Console(stderr=True).status(doing)


def say(line: str) -> None:
    print(printable(line))


def report(rows: list[dict[str, Any]], as_json: bool = False, *, title: str = "") -> None:
    if as_json:
        print(json.dumps(rows))
        return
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
