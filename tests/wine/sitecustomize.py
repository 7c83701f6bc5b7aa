"""Gets Python and trio past two calls that Wine 8 lacks. Nothing of Lahar's is changed."""

import sys

sys.modules["_wmi"] = None  # `platform` asks it for Windows's version, and has another way.

from trio._core import _io_windows  # noqa: E402

# As it starts, trio asks for a socket's handle in two ways, to find firewalls that intercept. Wine knows one.
_underlying = _io_windows._get_underlying_socket
_io_windows._get_underlying_socket = lambda sock, which=None: _underlying(sock)
