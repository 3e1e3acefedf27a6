"""What a host does not pass on to a model or a cache, read from the frames of its functions.

Programs import those functions by name, so they cannot be wrapped.
"""

import sys
from operator import attrgetter
from types import FrameType, SimpleNamespace
from typing import Any

_GENERATION = "mlx_lm.generate.generate_step"
_SPECULATION = "mlx_lm.generate.speculative_generate_step"
_STORE = "mlx_lm.models.cache.LRUPromptCache"
_PREFILLING = {
    _GENERATION: "prompt_cache",
    "mlx_lm.generate.PromptProcessingBatch.prompt": "self.prompt_cache",
    f"{_SPECULATION}.<locals>._prefill": "cache",
}
"""What drops the logits of its passes of several tokens, and where it has its caches."""


def _name(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"


def _frame_of(*functions: str, within: int) -> FrameType | None:
    """The nearest frame of these, among so many above the function that asks this module."""
    frame = sys._getframe(2).f_back  # noqa: SLF001
    for _ in range(within):
        if frame is None or _name(frame) in functions:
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
    frame = _frame_of(_GENERATION, within=12)
    names = frame.f_locals if frame else {}
    total, done = names.get("total_prompt_tokens"), names.get("prompt_processed_tokens")
    return None if total is None or done is None else total - done


def drops_logits(caches: Any) -> bool:
    """For a pass of several tokens. A wrong guess costs time or memory, never the answer."""
    if (frame := _frame_of(*_PREFILLING, within=8)) is None:
        return False
    names = SimpleNamespace(**frame.f_locals)
    try:  # A logits processor may be running a model of its own.
        return attrgetter(_PREFILLING[_name(frame)])(names) is caches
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
    methods = f"{_STORE}.fetch_nearest_cache", f"{_STORE}.insert_cache"
    if (frame := _frame_of(*methods, within=6)) is None:
        return None
    if (found := frame.f_locals.get("result")) is None:
        return sys.maxsize
    return len(found.longer) - min(len(frame.f_locals["tokens"]) - 1, found.common_prefix)


def vlm_trim_distance() -> int | None:
    """How far mlx-vlm wants to trim the cache in a PromptCacheState, if it is asking."""
    frame = _frame_of("mlx_vlm.generate.dispatch._prefix_cache_trim_amount", within=4)
    return None if frame is None else frame.f_locals["n_drop"]


def vlm_prompt_part(caches: Any, n_tokens: int) -> tuple[int, int] | None:
    """While mlx-vlm's generate_step() feeds a prompt: its tokens before this call, and in all."""
    frame = _frame_of("mlx_vlm.generate.ar.generate_step", within=8)
    if frame is None or (names := frame.f_locals).get("prompt_cache") is not caches:
        return None
    return names.get("processed_tokens", 0), names.get("total_tokens", n_tokens)


def vlm_stores_on_disk() -> bool:
    frame = _frame_of("mlx_vlm.apc.APCManager.store_exact_cache", within=8)
    return frame is not None and frame.f_locals["self"].disk is not None
