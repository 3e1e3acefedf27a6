"""Between one model's text and the engine: requests for a query, and decoders for their replies."""

import dataclasses
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer

from ..engine.request import ModelKey, Penalties, Request, Sampling
from ..lm.text import ModelText
from .config import ServerConfig
from .constraints import Grammar, token_table
from .errors import Refusal
from .grammars import Lark, reply_grammar
from .habits import n_common
from .prompts import Prompt, Prompter
from .query import ChatMessage, Query
from .replies import Decoder
from .syntax import Syntax

_TEXT_TOKENS = 512  # for a text completion with no limit, since a base model may never stop
_FROM_THE_MODEL = "temperature", "top_p", "top_k", "min_p"


def _given(query: Query, kind: Any) -> dict[str, Any]:
    """The fields of a dataclass that the body has too."""
    values = {each.name: getattr(query.body, each.name, None) for each in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def _sampling_in(config: dict[str, Any]) -> dict[str, Any]:
    """Of a generation_config.json. Without a temperature, one that samples means 1."""
    given = {name: config[name] for name in _FROM_THE_MODEL if config.get(name) is not None}
    if config.get("do_sample") is False:
        return given | {"temperature": 0.0}
    return {"temperature": 1.0} | given if config.get("do_sample") else given


class Translator:
    """It holds no weights, and any thread may use it."""

    def __init__(self, text: ModelText, config: ServerConfig) -> None:
        self._text, self._config, self._syntax = text, config, Syntax(text)
        self.prompter = Prompter(text, self._syntax, config.template_arguments)
        own = _sampling_in(text.generation_config) if config.use_generation_config else {}
        spared = [*text.tokenizer.encode("\n"), *self._syntax.ends]
        self._sampling: dict[str, Any] = own | config.sampling | {"xtc_spared": spared}
        call = self._syntax.markers.call
        self._call_token = self._syntax.added.get(call[0]) if call else None
        """The one token that starts a call, if there is such a token."""

    @cached_property
    def _table(self) -> LLTokenizer:
        return token_table(self._text, self._syntax)

    def prompts(self, query: Query, capacity: int | None) -> list[Prompt]:
        """Tools that may not be called stay in the prompt, and so in the cache, if that can be."""
        can_forbid = self._call_token is not None or self._syntax.is_harmony
        hides_tools = query.tool_use.mode == "none" and not can_forbid
        return self.prompter.prompts(query, capacity, hides_tools)

    def next_start(self, query: Query, reply: ChatMessage) -> Prompt:
        """What all prompts start with that go on from this reply, with its results or with a user.

        That is what two of them have in common, short of a token that could merge with their text.
        """
        results = [{"role": "tool", "tool_call_id": call["id"]} for call in reply["tool_calls"]]

        def going_on_with(text: str) -> Prompt:
            later = [message | {"content": text} for message in results or [{"role": "user"}]]
            messages = [*query.messages, reply, *later]
            longer = dataclasses.replace(query, messages=messages, fetches_images=False)
            return self.prompts(longer, None)[0]

        one, other = map(going_on_with, "AZ")
        n_tokens = max(n_common(one.tokens, other.tokens) - 1, 0)
        return dataclasses.replace(one, tokens=one.tokens[:n_tokens])

    def request(self, query: Query, prompt: Prompt, key: ModelKey, name: str) -> Request:
        body, config, penalties = query.body, self._config, _given(query, Penalties)
        if query.tool_use.mode == "none" and self._call_token is not None:
            penalties["logit_bias"] = (body.logit_bias or {}) | {self._call_token: -float("inf")}
        most = query.max_tokens or config.max_tokens or (_TEXT_TOKENS if query.prompts else None)
        return Request(
            model=key,
            tokens=prompt.tokens,
            name=name,
            namespace=body.cache_salt,
            max_tokens=most,
            stop=self._stops(query),
            sampling=Sampling(**self._sampling | _given(query, Sampling)),
            penalties=Penalties(**penalties),
            seed=None if body.seed in (None, -1) else (body.seed or 0) % 2**64,
            n=query.n,
            logprobs=query.logprobs,
            constraint=self._grammar(query, prompt),
            images=prompt.images,
            n_draft=config.n_draft if body.num_draft_tokens is None else body.num_draft_tokens,
            system_end=prompt.system_end,
            marks=prompt.marks,
        )

    def _stops(self, query: Query) -> list[list[int]]:
        """A decoder finds a stop string however it is spelled, but only a few tokens later."""
        tokenizer, strings = self._text.tokenizer, query.stop
        runs = {string: tokenizer.encode(string, add_special_tokens=False) for string in strings}
        exact = [run for string, run in runs.items() if run and string in tokenizer.decode(run)]
        return exact + [[end] for end in self._syntax.ends]

    def _grammar(self, query: Query, prompt: Prompt) -> Grammar | None:
        use, names = query.tool_use, query.tool_use.schemas().keys()
        if unknown := set(use.allowed or ()) - names:
            raise Refusal(f"`tool_choice` names {min(unknown)!r:.80}, which is not among `tools`.")
        if use.mode == "required" and not names:
            raise Refusal("`tool_choice` asks for a call, but there are no `tools`.")
        forbidden = use.mode == "none" and use.tools and self._syntax.is_harmony
        asked = {
            "`tool_choice`": use.mode == "required" or use.allowed or forbidden,
            "A tool's `strict`": use.strict and use.mode != "none",
            "The reply's format (`response_format`)": query.schema is not None,
        }
        if not (fields := [field for field, holds in asked.items() if holds]):
            return None
        try:
            if prompt.begun:
                raise ValueError("the last message has begun the reply")
            lark = Lark(self._syntax, self._table.is_special_token)
            source = reply_grammar(lark, use, query.schema, prompt.state, prompt.may_think)
            grammar = Grammar(source, self._text.source, self._table)
            if problem := grammar.problem():
                raise ValueError(problem)
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
            raise Refusal(f"{' and '.join(fields)} cannot be honoured: {error!s:.500}") from None
        return grammar

    def decoder(self, query: Query, prompt: Prompt, choice: int) -> Decoder:
        decoder = Decoder(choice, self._text.tokenizer, self._syntax, prompt.state, query)
        decoder.continue_after(list(prompt.begun))
        return decoder
