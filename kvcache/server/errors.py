"""Why a request gets no reply, in HTTP's terms."""

from ..engine import errors

TOO_LONG = "context_length_exceeded"


class Refusal(Exception):
    """Why one request fails, with its HTTP status and OpenAI's code."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def too_long(problem: str, flag: str | None) -> Refusal:
    """Agents compact their history on this error. Some know it by its code, and some by one or
    the other of the two phrases that it starts with.
    """
    advice = f"Shorten it, or raise {flag}." if flag else "Shorten it."
    message = f"The prompt is too long: it exceeds the context window. {problem} {advice}"
    return Refusal(message, code=TOO_LONG)


def refusal_for(error: errors.EngineError) -> Refusal:
    match error:
        case errors.TooLongError():
            return too_long(error.problem, f"--{error.option.replace('_', '-')}")
        case errors.RequestError():
            return Refusal(str(error))
        case errors.ModelNotFoundError():
            return Refusal(str(error), 404)
        case errors.StoppedError():
            return Refusal("The server is shutting down.", 503)
    return Refusal(str(error), 500)
