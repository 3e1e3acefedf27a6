"""From a request's body to checked tokens. This runs in the request's own thread."""

import argparse
import json
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from ..engine.request import Image
from ..lm import private
from ..lm.http import make_text_state_machine
from .errors import Refusal, too_long
from .turns import Turns

_MOST_STOPS, _LONGEST_STOP, _LONGEST_SALT = 256, 1024, 1024
_CHARACTERS_PER_TOKEN = 32  # Text averages about 4. Past this it is refused without tokenizing.
_TOKENS_WITHOUT_CAPACITY = 2**18  # stands in for it, in that limit alone
# These change a tokenizer that all requests share, or what it returns.
_TOKENIZER_ARGUMENTS = {"truncation", "padding", "max_length", "tokenizer_kwargs", "return_tensors"}


@dataclass
class Prompt:
    tokens: list[int]
    segment_ends: list[int]
    system_end: int
    """Where the system prompt ends, or 0."""
    images: list[Image]
    text_states: Any
    first_state: str
    tokenizer: Any


class Reader:
    """Makes the prompts of one model. It holds no weights, and any thread may use it."""

    def __init__(self, tokenizer: Any, processor: Any, flags: argparse.Namespace) -> None:
        self._tokenizer, self._processor, self._flags = tokenizer, processor, flags
        self._turns = Turns(tokenizer)

    def read(self, request: Any, args: Any, salt: str | None, capacity: int | None) -> Prompt:
        """Raises Refusal, and nothing else."""
        _check_text(request, args, capacity)
        try:
            return self._read(request, args, salt)
        except json.JSONDecodeError as error:
            raise Refusal(
                f"A tool call's `arguments` must be JSON, not {error.doc!r:.60}: {error}."
            ) from None
        except Exception as error:  # Templates and tokenizers raise whatever they like.
            raise Refusal(f"The prompt cannot be read: {type(error).__name__}: {error}") from None

    def _read(self, request: Any, args: Any, salt: str | None) -> Prompt:
        tokens, segments, state, vision = private.tokenize(
            self._turns.under(salt), self._processor, self._flags, request, args
        )
        images = []
        for start, pixels in zip(vision.starts, vision.pixel_values, strict=True) if vision else ():
            identity = vision.cache_key[start]
            size = len(list(takewhile(identity.__eq__, vision.cache_key[start:])))
            images.append(Image(start, start + size, identity, np.array(pixels)))
        ends, messages = list(accumulate(map(len, segments))), request.messages
        return Prompt(
            tokens=tokens,
            segment_ends=ends,
            system_end=ends[0] if len(ends) > 1 and messages[0].get("role") == "system" else 0,
            images=images,
            text_states=make_text_state_machine(self._tokenizer, args.stop_words),
            first_state=state,
            tokenizer=self._tokenizer,
        )


def _check_text(request: Any, args: Any, capacity: int | None) -> None:
    size = _n_characters([*vars(request).values(), args.chat_template_kwargs])
    if size > (most := _CHARACTERS_PER_TOKEN * (capacity or _TOKENS_WITHOUT_CAPACITY)):
        advice = "Shorten it, or raise --capacity." if capacity else "Shorten it."
        raise too_long(f"The prompt has {size:,} characters. The limit is {most:,}. {advice}")


def _n_characters(value: Any) -> int:
    """Of all that a template may write out. Images are not among it."""
    if isinstance(value, dict):
        value = [item for item in value.items() if item[0] not in ("image", "image_url")]
    if isinstance(value, list | tuple):
        return sum(map(_n_characters, value))
    return len(value) if isinstance(value, str) else 1


def check_request(request: Any, args: Any, salt: Any) -> None:
    """Refuse what mlx-lm's own checks let through, and no model could serve."""
    messages, stops, template = request.messages, args.stop_words, args.chat_template_kwargs or {}
    chat = request.request_type == "chat"
    rules = {
        "`prompt` must be one string": isinstance(request.prompt, str),
        "`messages` must not be empty": messages or not chat,
        "`max_tokens` must be at least 1": args.max_tokens >= 1,
        "`seed` must be from 0 to 2**64 - 1": 0 <= (args.seed or 0) < 2**64,
        "`draft_model` must be a string": isinstance(args.model.draft, str | None),
        "`xtc_threshold` must be at most 0.5": args.sampling.xtc_threshold <= 0.5
        or not args.sampling.xtc_probability,
        "`top_k` and `top_logprobs` must be integers, not true": (
            args.sampling.top_k is not True and args.top_logprobs is not True
        ),
        "`logit_bias` must hold numbers below 1e38": all(
            bias < 1e38 for bias in (args.logits.logit_bias or {}).values()
        ),
        f"`cache_salt` must be a string of at most {_LONGEST_SALT} characters": salt is None
        or (isinstance(salt, str) and len(salt) <= _LONGEST_SALT),
        f"`stop` must be at most {_MOST_STOPS} strings of {_LONGEST_STOP} characters": (
            isinstance(stops, list)
            and len(stops) <= _MOST_STOPS
            and all(isinstance(stop, str) and len(stop) <= _LONGEST_STOP for stop in stops)
        ),
        f"`chat_template_kwargs` must be an object without {sorted(_TOKENIZER_ARGUMENTS)}": (
            isinstance(template, dict) and not template.keys() & _TOKENIZER_ARGUMENTS
        ),
    }
    for name, value in (vars(args.sampling) | vars(args.logits)).items():
        if name != "logit_bias":
            rules[f"`{name}` must be a number below 2**31, not {value!r:.30}"] = abs(value) < 2**31
    for rule, holds in rules.items():
        if not holds:
            raise Refusal(f"{rule}.")
