"""mlx-lm makes each change to a cache layer by layer. The first layer makes it for all of them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from ..errors import StepError

T = TypeVar("T")
Request = tuple[str, Hashable]
_CHANGES = ("trim", "filter", "extend")


class _Round(NamedTuple):
    request: Request
    waiting: set[int]
    result: Any


class Rounds(list[_Round]):
    """The calls that some layers have made and others have yet to make, oldest first."""

    def once(self, seat: int, n_seats: int, request: Request, action: Callable[[], T]) -> T:
        owed = [found for found in self if seat in found.waiting]
        if joined := next((found for found in owed if found.request == request), None):
            joined.waiting.discard(seat)
            self[:] = [found for found in self if found.waiting]
            return joined.result
        skipped = next((found.request for found in owed if found.request[0] in _CHANGES), None)
        if skipped and request[0] in _CHANGES:
            raise StepError(
                f"One layer was given {skipped[0]}({skipped[1]}) and another {request[0]}"
                f"({request[1]}). A model's layers change together, so give them all the same."
            )
        result = action()
        if waiting := set(range(n_seats)) - {seat}:
            self.append(_Round(request, waiting, result))
        return result
