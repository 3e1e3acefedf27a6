"""What the server asks of a protocol."""

import json
import time
import uuid
from collections.abc import Iterable
from typing import Any, ClassVar

from ..errors import Refusal
from ..parts import Part, Usage
from ..query import Query

Json = dict[str, Any]


def arguments_text(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)


class Translation:
    """One request and its reply. Every part passes through `write`, whether it streams or not."""

    id_prefix: ClassVar[str]
    names_events: ClassVar[bool] = True
    """Whether each event of a stream has its `type` as its name too."""
    query: Query

    def __init__(self, fields: Json, fingerprint: str) -> None:
        """Raises Refusal."""
        self.id, self.created = f"{self.id_prefix}{uuid.uuid4()}", int(time.time())
        self.fingerprint = fingerprint
        self.query = self.read(fields)

    def read(self, fields: Json) -> Query:
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        """The events that go out with the headers."""
        return ()

    def write(self, part: Part) -> Iterable[Json]:
        raise NotImplementedError

    def closing(self, usage: Usage) -> Iterable[Json | str]:
        """A string goes into the stream as it is."""
        raise NotImplementedError

    def keepalive(self, n_fed: int, n_tokens: int) -> Json | str:
        return f": keepalive {n_fed}/{n_tokens}\n\n"

    def whole(self, usage: Usage) -> Json:
        raise NotImplementedError

    def count(self, n_tokens: int) -> Json:
        """The reply of a route that only counts the prompt."""
        return {"input_tokens": n_tokens}

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(refusal), "type": kind, "code": refusal.code}}

    def error_event(self, refusal: Refusal) -> Json:
        return self.error(refusal)

    def streams(self, refusal: Refusal) -> bool:
        """Whether clients look for this error in a stream, even if none has begun."""
        return False

    def encode(self, events: Iterable[Json | str]) -> bytes:
        lines = []
        for event in events:
            if isinstance(event, dict):
                name = f"event: {event['type']}\n" if self.names_events else ""
                event = f"{name}data: {json.dumps(event)}\n\n"
            lines.append(event)
        return "".join(lines).encode()
