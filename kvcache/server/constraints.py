"""A grammar as a constraint for the engine, by way of llguidance."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from ..engine.errors import RequestError
from ..lm import private
from ..lm.text import ModelText, TextSource, load_text
from .syntax import Syntax


def token_table(text: ModelText, syntax: Syntax) -> LLTokenizer:
    """This takes about a second for a large vocabulary."""
    return from_tokenizer(private.inner_tokenizer(text.tokenizer), eos_token=sorted(syntax.ends))


@lru_cache(1)
def _table_on_another_rank(source: TextSource) -> LLTokenizer:
    text = load_text(source)
    return token_table(text, Syntax(text))


class Grammar:
    def __init__(self, lark: str, source: TextSource, table: LLTokenizer | None = None) -> None:
        self._lark, self._source, self._table = lark, source, table

    def __reduce__(self) -> Any:
        return Grammar, (self._lark, self._source)

    @cached_property
    def _compiled(self) -> tuple[LLMatcher, set[int]]:
        table = self._table or _table_on_another_rank(self._source)
        return LLMatcher(table, self._lark, log_level=0), set(table.eos_tokens)

    def problem(self) -> str:
        """Why it cannot be compiled, if so. That work then stays out of the engine's thread."""
        return self._compiled[0].get_error().partition("\n")[0]

    def matcher(self, vocabulary: int) -> "GrammarMatcher":
        compiled, ends = self._compiled
        return GrammarMatcher(compiled.deep_copy(), ends, vocabulary)


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, ends: set[int], vocabulary: int) -> None:
        self._matcher, self._ends, self._n_words = matcher, ends, -(-vocabulary // 32)
        self._n_past_end = 0
        """llguidance is not told of these tokens, since it takes only one of several ends."""

    def mask(self) -> np.ndarray:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._n_words]
        if problem := self._matcher.get_error().partition("\n")[0]:
            raise RequestError(f"The reply cannot be held to its schema: {problem}")
        mask = np.zeros(self._n_words, np.int32)
        mask[: words.size] = words
        return mask

    def advance(self, token: int) -> bool:
        if token in self._ends:
            allowed = self._matcher.is_accepting()
            self._n_past_end += allowed
            return allowed
        return not self._n_past_end and self._matcher.try_consume_tokens([token]) == 1

    def rollback(self, n_tokens: int) -> None:
        n_ends = min(n_tokens, self._n_past_end)
        self._n_past_end -= n_ends
        if n_tokens > n_ends:
            self._matcher.rollback(n_tokens - n_ends)
