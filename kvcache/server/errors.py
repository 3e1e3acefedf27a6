"""Why a request gets no reply, in HTTP's terms."""

from ..engine import errors


class Refusal(Exception):
    """Why one request fails, with its HTTP status and OpenAI's code."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def too_long(message: str) -> Refusal:
    """Agents compact their history when they see this code."""
    return Refusal(message, code="context_length_exceeded")


def refusal_for(error: errors.EngineError) -> Refusal:
    match error:
        case errors.TooLongError():
            flag = f"--{error.option.replace('_', '-')}"
            return too_long(f"{error.problem} Shorten it, or raise {flag}.")
        case errors.RequestError():
            return Refusal(str(error))
        case errors.ModelNotFoundError():
            return Refusal(str(error), 404)
        case errors.StoppedError():
            return Refusal("The server is shutting down.", 503)
    return Refusal(str(error), 500)
