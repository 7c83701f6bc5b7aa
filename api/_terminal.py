"""What the commands share: their options, and how they show progress and results."""

import json
import re
from contextlib import AbstractContextManager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table


def size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise typer.BadParameter(f"{text!r} is not a size such as 512MiB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _device(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


ModelArgument = Annotated[str, typer.Argument(help="An ONNX or .lahar file, or hf://owner/repo/file.")]
Inputs = Annotated[list[str] | None, typer.Option("-i", "--input", help="FILE.npz or NAME=FILE.npy.")]
Device = Annotated[
    Any, typer.Option(parser=_device, metavar="DEVICE", help="auto, vulkan, host, an index or part of a name.")
]
Precision = Annotated[str, typer.Option(help="fp32 or fp16.")]
MemoryLimit = Annotated[int | None, typer.Option(parser=size, metavar="SIZE", help="Such as 512MiB.")]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]


def progress(doing: str) -> AbstractContextManager[object]:
    return Console(stderr=True).status(doing)


def report(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows))
        return
    table = Table(box=None)
    for heading in rows[0] if rows else ():
        table.add_column(heading.replace("_", " "), overflow="fold")
    for row in rows:
        # Names come from the user's file: the terminal must show them, not obey them.
        table.add_row(*(repr(cell)[1:-1] if isinstance(cell, str) else str(cell) for cell in row.values()))
    Console(markup=False, emoji=False, highlight=False).print(table)
