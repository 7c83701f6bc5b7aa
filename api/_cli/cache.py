"""The commands `lahar cache` and `lahar cache clear`."""

import json
import warnings
from pathlib import Path

import typer

from lahar._cli.terminal import Json, in_units, report, say
from lahar.graphs.errors import FormatError

OFF = "The cache is off, since LAHAR_CACHE is 'off'."

app = typer.Typer()


@app.callback(invoke_without_command=True)
def cache(context: typer.Context, as_json: Json = False) -> None:
    """Show the cache's size and place, or clear it."""
    if context.invoked_subcommand:
        context.obj = as_json
        return
    from lahar.graphs.cache.disk import BOUNDS

    folder, found = _contents()
    rows = [
        {"subfolder": name, "entries": len(sizes), "bytes": sum(sizes.values()), "bound_bytes": BOUNDS[name]}
        for name, sizes in found.items()
    ]
    total = sum(sum(sizes.values()) for sizes in found.values())
    if as_json:
        print(json.dumps({"folder": folder and str(folder), "bytes": total, "subfolders": rows}))
    elif folder:
        report(rows)
        say(f"The cache holds {in_units(total)}, in {folder}")
    else:
        say(OFF)


@app.command()
def clear(context: typer.Context, as_json: Json = False) -> None:
    """Empty the cache. That also drops converted models, and the results of `lahar tune`."""
    folder, found = _contents()
    sizes = {path: size for each in found.values() for path, size in each.items()}
    failures = []
    for path in sizes:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            failures.append(f"{str(path)!r}: {error.strerror}")
    tuned = any(not path.exists() for path in found.get("tuning", ()))
    dropped = " The results of `lahar tune` are gone too; run it again to get them back." * tuned
    if failures:
        raise FormatError(f"cannot delete {len(failures)} of {len(sizes)} entries, such as {failures[0]}.{dropped}")
    total = sum(sizes.values())
    if as_json or context.obj:
        print(json.dumps({"folder": folder and str(folder), "entries": len(sizes), "bytes": total, "tuning": tuned}))
    else:
        say(f"Freed {in_units(total)} in {folder}.{dropped}" if folder else OFF)


def _contents() -> tuple[Path | None, dict[str, dict[Path, int]]]:
    """Returns the cache's folder, and the size of each entry in each subfolder."""
    from lahar.graphs.cache import disk

    try:
        if not (folder := disk.folder()):
            return None, {}
        return folder.absolute(), {name: _sizes(folder / name) for name in disk.BOUNDS}
    except OSError as error:
        raise FormatError(f"cannot read the cache: {error}") from None


def _sizes(subfolder: Path) -> dict[Path, int]:
    from lahar.graphs.cache import disk

    if subfolder.is_symlink():
        warnings.warn(f"{subfolder} is a link, so it is left out", stacklevel=1)
        return {}
    return {path: status.st_size for path, status in disk.entries(subfolder.name).items()}
