"""An HTTP error status with its message."""

LONGEST_MESSAGE = 800  # enough to list a request's fields
CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


class HttpError(Exception):
    """As in OpenAI's API, `param` is the field at fault, and `code` is for programs to match."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param = status, param
        self.code = code or CODES.get(status) or ("invalid_value" if param else None)

    def body(self) -> dict[str, object]:
        """Megatron's client reads `message`, and OpenAI's reads `error`."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message, param = str(self)[:LONGEST_MESSAGE], self.param and self.param[:LONGEST_MESSAGE]
        error = {"message": message, "type": kind, "param": param, "code": self.code}
        return {"message": message, "error": error}
