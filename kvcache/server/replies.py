"""From one choice's tokens to the parts of its reply."""

import logging
import secrets
import string
from typing import Any

from ..engine.events import Generated, Logprob
from .calls import parse_calls
from .parts import Ended, EndReason, Part, ReasoningDelta, Score, Scored, TextDelta, ToolCall
from .query import Query, ToolUse
from .syntax import CALL, REASONING, TEXT, Needles, Syntax

log = logging.getLogger("kvcache")
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.
_DELTAS: dict[str, Any] = {TEXT: TextDelta, REASONING: ReasoningDelta}


def _call_id() -> str:
    """Mistral's templates take no other form."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class Divider:
    """Divides a reply's text at its markers. With no state, all of it is plain text.

    Newlines next to a marker belong to the marker. Templates write their own there, so a reply
    that kept them would come back as other tokens.
    """

    def __init__(self, choice: int, syntax: Syntax, state: str | None, use: ToolUse) -> None:
        self._choice, self._syntax, self._use = choice, syntax, use
        self.state, self.n_calls = state, 0
        self.parts: list[Part] = []
        self._blanks = "" if syntax.is_harmony else "\n"
        self._unread = ""
        """It may be the start of a marker."""
        self._newlines = ""
        """They may be followed by a marker."""
        self._after_marker = state == REASONING
        self._call: list[str] = []
        self._opening = ""

    @property
    def full(self) -> bool:
        """Whether it has the one call that was allowed."""
        return self.n_calls > 0 and not self._use.parallel

    def feed(self, text: str) -> None:
        if self.state is None:
            return self._add(TextDelta, text)
        self._unread += text
        while not self.full:
            before, marker, self._unread = self._syntax.needles[self.state].split(self._unread)
            self._write(before)
            if marker is None:
                break
            if self.state == CALL:
                self._end_call(marker)
            self._opening, self._newlines = self._newlines + marker, ""
            self.state = self._syntax.transitions[self.state][marker]
            self._after_marker = True

    def finish(self, whole: bool) -> None:
        """A call that was cut short is text, since its start could pass for a whole one."""
        if self.state is not None and not self.full:
            self._write(self._unread)
            if self.state == CALL:
                self._end_call("", whole)
            elif self.state in _DELTAS:
                self._add(_DELTAS[self.state], self._newlines)

    def _write(self, text: str) -> None:
        if self.state == CALL:
            self._call.append(text)
        elif self.state in _DELTAS:
            text = text.lstrip(self._blanks) if self._after_marker else self._newlines + text
            kept = text.rstrip(self._blanks)
            self._after_marker &= not text
            self._newlines = text[len(kept) :]
            self._add(_DELTAS[self.state], kept)

    def _add(self, kind: Any, text: str) -> None:
        last: Any = self.parts[-1] if self.parts else None
        if type(last) is kind:
            self.parts[-1] = kind(self._choice, last.text + text)
        elif text:
            self.parts.append(kind(self._choice, text))

    def _end_call(self, marker: str, whole: bool = True) -> None:
        text, self._call = "".join(self._call), []
        wanted = whole and self._use.mode != "none"
        calls = parse_calls(text, self._syntax.markers, self._use) if wanted else []
        if not calls:
            if wanted:
                log.warning("A tool call cannot be read, and is sent as text: %.200r", text)
            self._add(TextDelta, self._opening + text + marker)
        for call in calls if self._use.parallel else calls[:1]:
            call_id = str(call.get("id") or _call_id())
            self.parts.append(ToolCall(self._choice, call_id, call["name"], call["arguments"]))
            self.n_calls += 1


class Decoder:
    def __init__(
        self, choice: int, tokenizer: Any, syntax: Syntax, state: str | None, query: Query
    ) -> None:
        self._choice, self._tokenizer, self._syntax = choice, tokenizer, syntax
        self._detokenizer, self._n_known = tokenizer.detokenizer, len(tokenizer)
        self._divider = Divider(choice, syntax, state, query.tool_use)
        self._stops = Needles(query.stop)
        self._by_token = bool(query.stop) or query.logprobs is not None
        """Otherwise the text is read only where a marker may have come."""
        self._unread = ""
        """It may be the start of a stop string."""
        self._scored: list[Part] = []
        self.n_tokens = self.n_reasoning = 0
        self.ended: Ended | None = None

    def continue_after(self, tokens: list[int]) -> None:
        """Detokenizers drop the first space of a text, which is wrong in the middle of one."""
        for token in tokens:
            self._detokenizer.add_token(token)
        self._detokenizer.last_segment  # noqa: B018

    def feed(self, event: Generated) -> None:
        for i, token in enumerate(event.tokens):
            if self.ended:
                break
            self.n_tokens += 1
            self.n_reasoning += self._divider.state == REASONING
            # A model may have more logits than its tokenizer has tokens.
            if token < self._n_known and token not in self._syntax.ends:
                self._detokenizer.add_token(token)
            if self._by_token or token in self._syntax.added_ids:
                text = self._detokenizer.last_segment
                if event.logprobs:
                    self._score(token, text, event.logprobs[i])
                self._read(text)

    def _read(self, text: str) -> None:
        before, stop, self._unread = self._stops.split(self._unread + text)
        self._divider.feed(before)
        if self._divider.full:
            self._end("stop")
        elif stop is not None:
            self._end("stop string", stop)

    def _score(self, token: int, text: str, logprob: Logprob) -> None:
        def score(token: int, text: str, value: float) -> Score:
            spelled = self._tokenizer.convert_ids_to_tokens(token) or ""
            return Score(token, spelled, text, value if value > _LEAST_LOGPROB else _LEAST_LOGPROB)

        top = [score(other, self._tokenizer.decode([other]), value) for other, value in logprob.top]
        self._scored.append(Scored(self._choice, score(token, text, logprob.value), top))

    def finish(self, reason: EndReason) -> None:
        if not self.ended:
            self._detokenizer.finalize()
            self._read(self._detokenizer.last_segment)
        if not self.ended:
            self._divider.feed(self._unread)
            self._end(reason)

    def _end(self, reason: EndReason, stop: str | None = None) -> None:
        self._divider.finish(whole=reason == "stop")
        called = reason == "stop" and self._divider.n_calls
        self.ended = Ended(self._choice, "tool calls" if called else reason, stop)
        self._divider.parts.append(self.ended)

    def take(self) -> list[Part]:
        """The parts that have come since the last call."""
        if not self.ended and (text := self._detokenizer.last_segment):
            self._read(text)
        parts = self._scored + self._divider.parts
        self._scored, self._divider.parts = [], []
        return parts
