"""Tokenizing only the turns of a conversation that are new.

An agent sends its whole history with every request. A tokenizer cuts text at its special tokens
before it does anything else, so the tokens of the text between two ends of turn do not depend on
the rest, and can be remembered.
"""

import contextlib
import functools
import re
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

_MOST_CHARACTERS = 2**22  # of remembered text, about a million tokens
_ENTRY_CHARACTERS = 256  # What an entry costs beside its text.
_SAMPLE = [
    {"role": "user", "content": " Hello,\n"},
    {"role": "assistant", "content": "naïve  world "},
    {"role": "user", "content": "1234"},
]


def _clean_cuts(tokenizer: Any, ends_of_turn: Iterable[int]) -> list[str]:
    """The ends of turn before which the tokenizer always cuts, and takes nothing from the left."""
    added = tokenizer.added_tokens_decoder
    texts = {token.content for token in added.values()}

    def overlapped(end: str) -> bool:
        starts = tuple(end[:n] for n in range(1, len(end)))
        return any(end in text or text.endswith(starts) for text in texts - {end})

    ends = [added[token] for token in ends_of_turn if token in added]
    return [
        end.content
        for end in ends
        if not (end.lstrip or end.normalized or end.single_word or overlapped(end.content))
    ]


class Turns:
    def __init__(self, tokenizer: Any, ends_of_turn: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._known: OrderedDict[tuple[str | None, str], list[int]] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()
        self._cuts: re.Pattern[str] | None = None
        works = False
        with contextlib.suppress(Exception):  # Some models bring a tokenizer of their own make.
            if ends := _clean_cuts(tokenizer, ends_of_turn):
                self._cuts = re.compile(f"({'|'.join(map(re.escape, ends))})")
                works = self._apply(None, _SAMPLE) == tokenizer.apply_chat_template(_SAMPLE)
        self.works, self._cuts = works, self._cuts if works else None

    def under(self, salt: str | None) -> Any:
        """The tokenizer, for one tenant, who cannot tell from its speed what others have sent."""
        if not self.works:
            return self._tokenizer
        return _Tokenizer(self._tokenizer, functools.partial(self._apply, salt))

    def _apply(self, salt: str | None, messages: Any, tokenize: bool = True, **options: Any) -> Any:
        text = self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        return self.encode(salt, text) if tokenize else text

    def encode(self, salt: str | None, text: str) -> list[int]:
        """A rendered prompt's tokens."""
        if self._cuts is None:
            return self._tokenizer.encode(text, add_special_tokens=False)
        first, *rest = self._cuts.split(text)
        tokens: list[int] = []
        for piece in (first, *map(str.__add__, rest[::2], rest[1::2])):
            tokens += self._encode(salt, piece)
        return tokens

    def _encode(self, salt: str | None, piece: str) -> list[int]:
        key = salt, piece
        with self._lock:
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
        tokens = self._tokenizer.encode(piece, add_special_tokens=False)
        with self._lock:
            self._size += 0 if key in self._known else len(piece) + _ENTRY_CHARACTERS
            self._known[key] = tokens
            while self._size > _MOST_CHARACTERS:
                (_, oldest), _ = self._known.popitem(last=False)
                self._size -= len(oldest) + _ENTRY_CHARACTERS
        return tokens


class _Tokenizer:
    def __init__(self, tokenizer: Any, apply_chat_template: Any) -> None:
        self._tokenizer, self.apply_chat_template = tokenizer, apply_chat_template

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)
