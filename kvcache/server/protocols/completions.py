"""OpenAI's text completions, and what its chat completions have in common with them."""

# pydantic copies its defaults.
# ruff: noqa: RUF012

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from ..bodies import Body, Length, Shape, Stops, listed
from ..errors import Refusal
from ..parts import Admitted, Ended, Part, Score, Scored, TextDelta, Usage
from ..query import Query
from .base import Json, Translation

MOST_CHOICES = 128
MOST_LOGPROBS = 20
FINISH_REASONS = {
    "stop": "stop",
    "stop string": "stop",
    "tool calls": "tool_calls",
    "length": "length",
}
_GRAMMARS = "guided_json guided_regex guided_choice guided_grammar structured_outputs json_schema"


class StreamOptions(Shape):
    include_usage: bool = False


class NamedSchema(Shape):
    json_schema: Json = Field({}, alias="schema")


class ResponseFormat(Shape):
    type: Annotated[str, Field(pattern="^(text|json_object|json_schema)$")]
    json_schema: NamedSchema | None = None

    def wanted(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise Refusal("`response_format.json_schema` is missing.")
        return self.json_schema.json_schema


class ChoicesBody(Body):
    unsupported: ClassVar = {
        **dict.fromkeys([*_GRAMMARS.split(), "grammar"], "Use `response_format`."),
        **dict.fromkeys(["stop_token_ids", "bad_words"], "Use `stop` or `logit_bias`."),
        **dict.fromkeys(["min_tokens", "ignore_eos"], "Use `logit_bias` on the end of a reply."),
    }

    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    stop: Annotated[Stops, BeforeValidator(listed)] = []
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    top_logprobs: Annotated[int, Field(ge=-1, le=MOST_LOGPROBS)] = 0
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = StreamOptions()

    def query(self, logprobs: bool, **more: Any) -> Query:
        return Query(
            self,
            schema=self.response_format.wanted() if self.response_format else None,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            n=self.n,
            logprobs=max(self.top_logprobs, 0) if logprobs or self.top_logprobs > 0 else None,
            **more,
        )


def _entry(score: Score) -> Json:
    return {"id": score.id, "token": score.token, "logprob": score.logprob, "bytes": None}


class Choices(Translation):
    """A reply is a list of choices. A stream has a chunk for each part of one."""

    names_events = False
    kinds: ClassVar[tuple[str, str]]
    """The `object` of a whole reply, and of a chunk."""
    body: ChoicesBody

    def __init__(self, fields: Json, fingerprint: str) -> None:
        super().__init__(fields, fingerprint)
        self._parts: defaultdict[int, list[Any]] = defaultdict(list)
        """By choice, those that have not been sent."""

    def choice(self, index: int, parts: list[Any]) -> Json:
        """These parts in the protocol's own fields."""
        raise NotImplementedError

    def logprobs(self, scored: list[Scored]) -> Json:
        entries = [_entry(s.score) | {"top_logprobs": list(map(_entry, s.top))} for s in scored]
        return {"content": entries}

    def write(self, part: Part) -> Iterable[Json]:
        if isinstance(part, Admitted):
            return ()
        self._parts[part.choice].append(part)
        if not self.body.stream or isinstance(part, Scored):  # It goes with the text after it.
            return ()
        return [self._reply([self._choice(part.choice)])]

    def _choice(self, index: int) -> Json:
        parts = self._parts.pop(index)
        reason = FINISH_REASONS[parts[-1].reason] if isinstance(parts[-1], Ended) else None
        choice = {"index": index, "finish_reason": reason} | self.choice(index, parts)
        if scored := [part for part in parts if isinstance(part, Scored)]:
            choice["logprobs"] = self.logprobs(scored)
        return choice

    def _reply(self, choices: list[Json], usage: Usage | None = None) -> Json:
        reply = {
            "id": self.id,
            "system_fingerprint": self.fingerprint,
            "object": self.kinds[self.body.stream],
            "model": self.body.model,
            "created": self.created,
            "choices": choices,
        }
        if usage is not None:
            reply["usage"] = {
                "prompt_tokens": usage.n_prompt,
                "completion_tokens": usage.n_generated,
                "total_tokens": usage.n_prompt + usage.n_generated,
                "prompt_tokens_details": {"cached_tokens": usage.n_cached},
                "completion_tokens_details": {"reasoning_tokens": usage.n_reasoning},
            }
        return reply

    def closing(self, usage: Usage) -> Iterable[Json | str]:
        if self.body.stream_options.include_usage:
            yield self._reply([], usage)
        yield "data: [DONE]\n\n"

    def whole(self, usage: Usage) -> Json:
        return self._reply([self._choice(index) for index in sorted(self._parts)], usage)

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        """A missing model is a bare string, as in mlx-lm's server."""
        return {"error": str(refusal)} if refusal.status == 404 else super().error(refusal)


def _prompts(prompt: Any) -> Any:
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if several else [prompt]


class TextBody(ChoicesBody):
    unsupported: ClassVar = ChoicesBody.unsupported | {"suffix": "Put it into the prompt."}

    prompt: Annotated[
        list[str | Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]],
        Field(max_length=MOST_CHOICES),
        BeforeValidator(_prompts),
    ]
    logprobs: bool | Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = False
    echo: bool = False
    best_of: int = 1


class TextCompletion(Choices):
    id_prefix = "cmpl-"
    kinds = "text_completion", "text_completion"

    def read(self, fields: Json) -> Query:
        self.body = body = TextBody.read(fields)
        if not isinstance(body.logprobs, bool):
            body.top_logprobs = max(body.top_logprobs, body.logprobs)
        query = body.query(body.logprobs is not False, prompts=body.prompt)
        if (n_choices := len(body.prompt) * body.n) > MOST_CHOICES:
            raise Refusal(
                f"`prompt` and `n` make {n_choices} choices. The limit is {MOST_CHOICES}."
            )
        if body.best_of > body.n:
            raise Refusal("`best_of` is not supported. Ask for `n` choices with their `logprobs`.")
        if body.echo and (query.logprobs is not None or list in map(type, body.prompt)):
            raise Refusal("`echo` is supported only for a prompt of text, and without `logprobs`.")
        echoed = [prompt for prompt in body.prompt for _ in range(body.n)] if body.echo else []
        self._unechoed: dict[int, Any] = dict(enumerate(echoed))
        self._n_characters: defaultdict[int, int] = defaultdict(int)
        return query

    def choice(self, index: int, parts: list[Any]) -> Json:
        text = "".join(part.text for part in parts if isinstance(part, TextDelta))
        return {"text": self._unechoed.pop(index, "") + text}

    def logprobs(self, scored: list[Scored]) -> Json:
        """In OpenAI's fields for this route, and in those of chat, where mlx-lm has them."""
        offsets = []
        for each in scored:
            offsets.append(self._n_characters[each.choice])
            self._n_characters[each.choice] += len(each.score.text)
        return super().logprobs(scored) | {
            "tokens": [each.score.text for each in scored],
            "token_logprobs": [each.score.logprob for each in scored],
            "top_logprobs": [{s.text: s.logprob for s in reversed(each.top)} for each in scored],
            "text_offset": offsets,
        }
