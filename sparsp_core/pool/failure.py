"""The error for an exception that a worker raised, and that was not a lack of memory."""

from sparsp_core.errors import WorkerError


class RequestError(WorkerError):
    """`cause` is the exception's class and text. `request` is the kind that was being served, if it was still open."""

    def __init__(self, text: str, cause: str = "", request: type | None = None) -> None:
        super().__init__(text)
        self.cause, self.request = cause, request
