"""`python -m kvcache check`: each kernel's reference case and the forced races, run here."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
import numpy as np

from .. import targets
from ..cache import KVCache
from ..errors import CacheOverflowError
from ..spec.arguments import TARGET_VARIABLE
from ..standalone import copy, kv_cache_copy, saxpy
from ..targets import memo, selftest
from ..targets.base import Target
from ..targets.kernels import KernelTarget
from ..targets.selftest import SelfTestFailure, expect
from . import options

HELP = "run the kernels' reference cases on this machine"


def _bfloat16(values: np.ndarray) -> mx.array:
    """Rounded by ml_dtypes, so that the reference owes nothing to MLX."""
    import ml_dtypes  # It is slow to import, and no other command needs it.

    bits = values.astype(np.float32).astype(ml_dtypes.bfloat16).view(np.uint16)
    return mx.array(bits).view(mx.bfloat16)


def _expect_bits(got: mx.array, wanted: np.ndarray) -> None:
    expect("the new buffer", got.view(mx.uint16), _bfloat16(wanted).view(mx.uint16))


def _copy() -> None:
    expect("the copy", copy(mx.arange(48)), mx.array(list(range(48))))


def _saxpy() -> None:
    i = np.arange(1024, dtype=np.float32)
    expect("the result", saxpy(2, mx.array(i), mx.array(1024 - i)), mx.array(i + 1024))


def _linear_rows() -> None:
    src, wanted = np.arange(512) * 0.01, np.zeros(64 * 128)
    got = kv_cache_copy(_bfloat16(src), _bfloat16(wanted), 0, 128, 4, 64, False)
    wanted[:512] = src
    _expect_bits(got, wanted)


def _sliding_rows() -> None:
    src, wanted = (np.arange(192) + 1) * 0.1, -np.arange(256) * 0.01
    got = kv_cache_copy(_bfloat16(src), _bfloat16(wanted), 6, 64, 3, 4, True)
    wanted.reshape(4, 64)[[2, 3, 0]] = src.reshape(3, 64)
    _expect_bits(got, wanted)


def _no_rows() -> None:
    one = np.ones(1)
    _expect_bits(kv_cache_copy(_bfloat16(2 * one), _bfloat16(one), 0, 64, 0, 64, False), one)


def _overflow() -> None:
    buffer = _bfloat16(np.zeros(128))
    try:
        kv_cache_copy(buffer, buffer, 3, 1, 2, 4, False)
    except CacheOverflowError:
        return
    raise SelfTestFailure("two rows were accepted at position 3 of 4")


def _ring() -> None:
    cache = KVCache(n_layers=1, n_kv_heads=2, head_dim=64, window=8, keep=2)
    tokens = _bfloat16(np.random.default_rng(0).standard_normal((1, 2, 60, 64)))
    for first, stop in ((0, 5), (5, 50), (50, 60)):
        cache.append(0, tokens[:, :, first:stop], -tokens[:, :, first:stop])
    cache.trim(4)
    keys, values = cache.read(0)
    wanted = tokens[:, :, mx.array([0, 1, *range(50, 56)])]
    expect("the keys", keys, wanted)
    expect("the values", values, -wanted)


def _cases(target: Target) -> dict[str, Callable[[], None]]:
    cases: dict[str, Callable[[], None]] = {
        "copy": _copy,
        "saxpy": _saxpy,
        "kv_cache_copy, linear": _linear_rows,
        "kv_cache_copy, sliding": _sliding_rows,
        "kv_cache_copy, no rows": _no_rows,
        "kv_cache_copy, overflow": _overflow,
        "append and read, wrapped ring": _ring,
    }
    if isinstance(target, KernelTarget):
        cases |= selftest.whole(target)
        cases["forced ordering races, under capture"] = partial(
            selftest.check_ordering, target, selftest.RACE_REPEATS, captured=True
        )
        if (tuned := targets.tuned(target)) is not target:
            cases |= {
                f"{title} (tuned)": case for title, case in selftest.of_formats(tuned).items()
            }
    return cases


@contextmanager
def _no_fallback(target: Target) -> Iterator[None]:
    """Naming the target turns a failed self-test into an error."""
    before = os.environ.get(TARGET_VARIABLE, "")
    os.environ[TARGET_VARIABLE] = target.name
    try:
        yield
    finally:
        os.environ[TARGET_VARIABLE] = before


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_target(parser)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    target, n_failed = targets.untested(args.target), 0
    print(f"device  {memo.device_name()}")
    print(f"target  {target.name} (MLX {memo.mlx_version()})\n")
    cases = _cases(target)
    with _no_fallback(target):
        for title, case in cases.items():
            try:
                case()
                print(f"PASS  {title}", flush=True)
            except Exception as error:  # A compiler's complaint is a result here too.
                print(f"FAIL  {title}: {error}", flush=True)
                n_failed += 1
    print(f"\n{len(cases) - n_failed} of {len(cases)} passed.")
    if target.name == "ops":
        print("This target runs no kernels, so there is no ordering race to force.")
    if n_failed:
        memo.Memo(target.name).forget()  # No later process may rely on an earlier pass.
    return 1 if n_failed else 0
