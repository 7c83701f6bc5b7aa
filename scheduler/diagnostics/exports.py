"""Writes a profile as a table, as a trace and as a page."""

import codecs
import csv
import io
import json
import os
from importlib.resources import files
from string import Template
from typing import Any

from lahar.graphs.cache.atomic import replacing
from lahar.scheduler.chrome_trace import TraceFile
from lahar.scheduler.diagnostics.measurements import Measurements, operator_totals
from lahar.scheduler.diagnostics.printable import printable

COLUMNS = (
    *("name", "operator", "layers", "kernel", "dispatches", "workgroups", "worker", "start", "seconds"),
    *("operations", "bytes", "operations_a_second", "bytes_a_second", "scratch_bytes", "alive", "disposed"),
    *("live_bytes", "used", "busy", "free", "total"),
)

LONGEST_CELL = 32_000
"""Excel spills what is past 32,767 characters into a new row."""


def rows(profile: Measurements) -> list[dict[str, Any]]:
    return [{"step": n} | {key: getattr(step, key) for key in COLUMNS} for n, step in enumerate(profile.steps)]


def write_csv(profile: Measurements, path: str | os.PathLike[str]) -> None:
    # All text is quoted, since some spreadsheets would split a bare cell at a semicolon.
    table = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(["step", *COLUMNS])
    table.writerows(map(_cell, row.values()) for row in rows(profile))
    contents = text.getvalue()
    with replacing(path) as file:
        file.write(b"" if contents.isascii() else codecs.BOM_UTF8)  # Or Excel would guess at the encoding.
        file.write(contents.encode())


def _cell(value: float | str | tuple[str, ...]) -> float | str:
    if not isinstance(value, str | tuple):
        return value
    # An apostrophe tells a spreadsheet that what looks like a formula is text.
    names = [value] if isinstance(value, str) else value
    text = printable(", ".join(f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name for name in names))
    return text if len(text) <= LONGEST_CELL else f"{text[:LONGEST_CELL]}... ({len(names)} in all)"


def write_trace(profile: Measurements, path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        trace = TraceFile(file, profile.device, origin=0)
        for step, row in zip(profile.steps, rows(profile), strict=True):
            details = {key: row[key] for key in row if key not in ("name", "worker", "start", "seconds", "alive")}
            trace.work(step.worker, printable(step.name), step.start, step.start + step.seconds, **details)
            trace.counter("memory", step.start, used=step.used, unused=step.busy - step.used, free=step.free)
        for name, worker, start, seconds, size in profile._transfers:
            trace.work(worker, name, start, start + seconds, bytes=size)
        trace.finish()


def write_page(profile: Measurements, path: str | os.PathLike[str]) -> None:
    data = {
        "device": profile.device,
        "seconds": profile.seconds,
        "peaks": {"device": profile.device_peak, "host": profile.host_peak, "joint": profile.peak},
        "steps": [row | {"alive": len(row["alive"])} for row in rows(profile)],
        "operators": operator_totals(profile),
        "tenants": [slot._asdict() for slot in profile._slots],
        "crossings": [transfer._asdict() for transfer in profile._transfers],
    }
    page, style, script = (files(__package__).joinpath(f"page.{x}").read_text("utf-8") for x in ("html", "css", "js"))
    # With no < in it, nothing in the data can end the element that holds it.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    with replacing(path) as file:
        file.write(Template(page).substitute(style=style, script=script, data=embedded).encode())
