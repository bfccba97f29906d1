"""Why a request gets no answer. Messages go to the client alone, never to the log."""

from typing import Any


class ApiError(Exception):
    """Carries its HTTP status. This base is the server's own fault."""

    status = 500
    type = "InternalServerError"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    def body(self) -> dict[str, Any]:
        error = {"message": self.message, "type": self.type, "param": self.param, "code": self.status}
        return {"error": error}


class BadRequest(ApiError, ValueError):
    """A ValueError too, which is what callers of `LLM` catch."""

    status = 400
    type = "BadRequestError"


class NotFound(BadRequest):
    status = 404
    type = "NotFoundError"


class TooLarge(BadRequest):
    status = 413
    type = "PayloadTooLargeError"


class Unavailable(ApiError):
    """The same request may succeed later, so the answer has a `Retry-After`."""

    status = 503
    type = "ServiceUnavailableError"
