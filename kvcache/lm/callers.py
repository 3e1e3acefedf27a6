"""What mlx-lm does not pass on to a model or a cache, read from the frames of its functions.

Programs import those functions by name, so they cannot be wrapped.
"""

import inspect
import sys
from collections.abc import Callable
from operator import attrgetter
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

from mlx_lm.generate import PromptProcessingBatch, generate_step, speculative_generate_step
from mlx_lm.models.cache import LRUPromptCache

_SPECULATION = inspect.unwrap(speculative_generate_step)

_INNER = filter(inspect.iscode, _SPECULATION.__code__.co_consts)
_prefilling: dict[CodeType, str] = {
    inspect.unwrap(generate_step).__code__: "prompt_cache",
    PromptProcessingBatch.prompt.__code__: "self.prompt_cache",
    **{code: "cache" for code in _INNER if code.co_name == "_prefill"},
}
"""What drops the logits of its passes of several tokens, and where it has its caches."""


def _frame_of(*functions: Callable[..., Any] | CodeType, within: int) -> FrameType | None:
    """The nearest frame of these, among so many above the function that asks this module."""
    codes = [getattr(function, "__code__", function) for function in functions]
    frame = sys._getframe(2).f_back  # noqa: SLF001
    for _ in range(within):
        if frame is None or any(frame.f_code is code for code in codes):
            return frame
        frame = frame.f_back
    return None


def max_kv_size() -> Any:
    """make_prompt_cache(), and its copies in other libraries, drop this argument for any model
    that has a make_cache().
    """
    caller = sys._getframe(2)  # noqa: SLF001
    code = caller.f_code
    given = "max_kv_size" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return caller.f_locals["max_kv_size"] if given else None


def prompt_tokens_left() -> int | None:
    """While generate_step() feeds a prompt: this chunk's tokens and all that follow it."""
    frame = _frame_of(inspect.unwrap(generate_step), within=12)
    names = frame.f_locals if frame else {}
    total, done = names.get("total_prompt_tokens"), names.get("prompt_processed_tokens")
    return None if total is None or done is None else total - done


def drops_logits(caches: Any) -> bool:
    """For a pass of several tokens. A wrong guess costs time or memory, never the answer."""
    if (frame := _frame_of(*_prefilling, within=8)) is None:
        return False
    names = SimpleNamespace(**frame.f_locals)
    try:  # A logits processor may be running a model of its own.
        return attrgetter(_prefilling[frame.f_code])(names) is caches
    except AttributeError:
        return False


def is_splitting_caches() -> bool:
    """Speculative decoding takes a model's caches to be as many as its `layers`."""
    return _frame_of(_SPECULATION, within=1) is not None


def is_drafting(model: Any) -> bool:
    frame = _frame_of(_SPECULATION, within=8)
    return frame is not None and frame.f_locals["draft_model"] is model


def stock_trim_distance() -> int | None:
    """How far LRUPromptCache wants to trim a cache, if it is asking. On storing, sys.maxsize."""
    methods = LRUPromptCache.fetch_nearest_cache, LRUPromptCache.insert_cache
    if (frame := _frame_of(*methods, within=6)) is None:
        return None
    if (found := frame.f_locals.get("result")) is None:
        return sys.maxsize
    return len(found.longer) - min(len(frame.f_locals["tokens"]) - 1, found.common_prefix)
