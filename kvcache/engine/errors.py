"""Why a request fails."""

from ..errors import KVCacheError


class EngineError(KVCacheError):
    """As itself: the model raised an error, and again when the request ran alone."""


class RequestError(EngineError, ValueError):
    """The request asks for something that its model cannot do."""


class TooLongError(RequestError):
    def __init__(self, problem: str, option: str) -> None:
        super().__init__(f"{problem} Shorten it, or raise `{option}`.")
        self.problem, self.option = problem, option


class ModelNotFoundError(EngineError, ValueError):
    """A model, its draft or its adapter is missing or cannot be read."""


class StoppedError(EngineError):
    """The engine was stopped before the request had ended."""
