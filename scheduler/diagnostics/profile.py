"""`lahar.Profile`: the measurements of one run, and the files that they can be written to."""

import os

from lahar.scheduler.diagnostics import exports
from lahar.scheduler.diagnostics.measurements import Measurements


class Profile(Measurements):
    """Where the time and the memory of one run went. Get one from `model.profile`."""

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Writes a table with a row for each step."""
        exports.write_csv(self, path)

    def to_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the steps in Chrome's trace format, for Perfetto."""
        exports.write_trace(self, path)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a report as one page, which needs no network."""
        exports.write_page(self, path)
