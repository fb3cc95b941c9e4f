"""An HTTP error status with its message."""

LONGEST_MESSAGE = 400


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> dict[str, object]:
        """Megatron's client reads `message`, and OpenAI's reads `error`."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self)[:LONGEST_MESSAGE]
        return {"message": message, "error": {"message": message, "type": kind}}
