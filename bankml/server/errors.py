from bankml.errors import BankmlError
from bankml.text.length import PromptTooLongError


class RefusalError(BankmlError):
    """One with an HTTP status of its own. Any other BankmlError is a 400."""

    def __init__(self, status: int, message: str, code: str | None = None, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field


def error_body(path: str, error: BankmlError) -> tuple[int, dict[str, object]]:
    """In the shape of the API that `path` belongs to."""
    code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
    refusal = error if isinstance(error, RefusalError) else RefusalError(400, str(error), code)
    message = str(error).encode(errors="replace").decode()
    if not path.startswith("/v1"):
        return 503 if refusal.status == 429 else refusal.status, {"error": message}  # as Ollama says "busy"
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if refusal.status == 429 else kind
    details = {"message": message, "type": kind, "param": refusal.field, "code": refusal.code}
    return refusal.status, {"error": details}
