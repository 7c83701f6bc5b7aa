"""Each error's status code, and its body in the form that the request's protocol has for errors."""

import logging
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from lahar.graphs.errors import GraphError, InputError, LaharError, OutOfMemoryError, UnsupportedError

logger = logging.getLogger("lahar")

_CLIENT_CLOSED_REQUEST = 499
"""nginx's status for a client that disconnected before its response. Only the statistics ever see it."""


class FieldError(InputError):
    """A mistake in one field of a request. OpenAI's error bodies name the field, and have a code for some mistakes."""

    def __init__(self, message: str, field: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message, field, code, status)  # Pickling keeps only `args`.
        self.message, self.field, self.code, self.status = message, field, code, status

    def __str__(self) -> str:
        return self.message


def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    status, message, headers = _classify(error)
    message = message.encode(errors="backslashreplace").decode()  # It may quote half a surrogate pair.
    if not request.scope["path"].startswith("/v1/"):
        return JSONResponse({"error": message}, status, headers)
    details = {
        "message": message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": error.field if isinstance(error, FieldError) else None,
        "code": error.code if isinstance(error, FieldError) else "invalid_api_key" if status == 401 else None,
    }
    return JSONResponse({"error": details}, status, headers)


def _classify(error: Exception) -> tuple[int, str, Mapping[str, str] | None]:
    """Returns the status, the message and any headers. It logs the errors that are no fault of the client's."""
    match error:
        case HTTPException():
            return error.status_code, error.detail, error.headers
        case FieldError():
            return error.status, str(error), None
        case InputError() | GraphError() | UnsupportedError():
            return 400, str(error), None
        case OutOfMemoryError():
            return 413, str(error), None
        case LaharError():
            logger.error("%s: %s", type(error).__name__, error)
            return 500, str(error), None
    logger.error("a request failed", exc_info=error)
    return 500, "the server failed, and its log says why", None
