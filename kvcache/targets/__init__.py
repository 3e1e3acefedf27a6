"""Choose what runs the operations, and prove on first use that it works and is worth using."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import asdict
from functools import cache, partial

import mlx.core as mx

from ..errors import KVCacheError
from ..spec.arguments import TARGETS, requested_target
from ..spec.layout import LayerSpec, Layout
from ..spec.retention import Global
from ..spec.versions import TESTED, is_tested
from . import memo, race, selftest, timing, tuning
from .base import Target
from .kernels import KernelTarget
from .memo import Memo
from .ops import OpsTarget
from .selftest import LayerCase
from .tuning import Tuning
from .variants import Variant

_targets: dict[str, Target] = {
    "metal": KernelTarget("metal"),
    "cuda": KernelTarget("cuda"),
    "ops": OpsTarget(),
}
# What this process knows. An answer never changes by itself, so caches of one shape get one
# target, and can be joined.
_tunings: dict[str, Tuning | None] = {}
_failures: dict[tuple[object, ...], str | None] = {}
_races: dict[tuple[object, ...], float | None] = {}
_recalled: set[tuple[object, ...]] = set()
"""The passes that another process found. This one may not have compiled their kernels yet."""
_on_trial: dict[str, Tuning] = {}
_warned: set[str] = set()
_lock = threading.RLock()
_WAY_OUT = 'Use target="ops", and run `python -m kvcache check`.'
_NO_RESULT = "no result"


class RefusedVariantError(KVCacheError):
    """A named target was about to launch a variant that failed its self-test."""


class _Substitute(OpsTarget):
    """`ops`, where an automatic choice has passed the kernels over."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


def reason_for(target: Target) -> str:
    """Why an automatic choice passed the kernels over, or "" if it did not."""
    return target.reason if isinstance(target, _Substitute) else ""


def available(name: str) -> bool:
    if name == "cuda":
        # The tile multiply needs Ampere's bfloat16 tensor cores; the self-test finds older cards.
        return mx.cuda.is_available() and mx.device_count(mx.gpu) > 0
    return name == "ops" or mx.metal.is_available()


def untested(name: str | None) -> Target:
    """The named target, or the best one here, before any self-test."""
    name = requested_target(name)
    if name is None:
        on_cpu = mx.default_device() == mx.cpu and mx.device_count(mx.gpu) > 0
        name = "ops" if on_cpu else next(filter(available, TARGETS))
    if not available(name):
        others = " or ".join(f'"{other}"' for other in TARGETS if available(other))
        raise ValueError(f'The "{name}" target is not available on this machine. Use {others}.')
    return _targets[name]


def for_pool(name: str | None, layout: Layout, piece_tokens: Sequence[int]) -> Target:
    """The target for a pool whose kinds of layer have pieces of these lengths."""
    return resolve(name, list(map(LayerCase.of, layout.kinds, piece_tokens)))


def for_cache(name: str | None, layout: Layout, make: timing.MakeCache) -> Target:
    """The target for contiguous storage. `make` is KVCache, for the race on first use."""
    target = resolve(name, list(map(LayerCase.of, layout.kinds)))
    if isinstance(target, KernelTarget) and target.automatic:
        ratio = raced(target, layout, make)
        if ratio is not None and ratio >= race.CLEAR_LOSS:
            return _Substitute(
                f'the "{target.name}" kernels took {ratio:.1f} times as long as stock attention '
                "on this device"
            )
    return target


def resolve(name: str | None, cases: Sequence[LayerCase] = ()) -> Target:
    """A target that has passed its self-test for storing these layers, and for decoding on them.

    One that was chosen automatically falls back to `ops` if it fails; a named one raises.
    """
    target, automatic = untested(name), requested_target(name) is None
    if not isinstance(target, KernelTarget):
        return target
    with _lock:
        # A tuning that suits one head size may be too large for another.
        runners = [tuned(target)] if _on_trial else dict.fromkeys([tuned(target), target])
    for runner in runners:
        with _lock:
            failure = _first_failure(runner, cases)
        if failure is None:
            return _configured(target, runner.tuning, automatic)
    failed = f'"{target.name}" target failed its self-test: {failure}'
    if not automatic:
        raise KVCacheError(f"The {failed}. {_WAY_OUT}")
    _warn_once(target.name, f'The {failed}. Falling back to "ops".')
    return _Substitute(f"the {failed.splitlines()[0]}")


def admits(target: Target, variant: Variant, compiled: bool = False) -> bool:
    """Whether a variant has passed its self-test. For a named target, a failure raises.

    With `compiled`, a pass of another process does not count.
    """
    assert isinstance(target, KernelTarget)
    check = partial(selftest.check_variant, target, variant)
    if (failure := _failure(target, variant, check, compiled)) is None:
        return True
    failed = f'A variant of "{target.name}" attention ({variant}) failed its self-test: {failure}.'
    if not target.automatic:
        raise RefusedVariantError(f"{failed} {_WAY_OUT}")
    _warn_once(
        f"{target.name} variants", f"{failed} Calls that need such a variant gather instead."
    )
    return False


def require(target: Target, variant: Variant) -> None:
    """admits(), for a kernel that nothing can stand in for."""
    assert isinstance(target, KernelTarget)
    if failure := _failure(target, variant, partial(selftest.check_variant, target, variant)):
        raise RefusedVariantError(
            f"A kernel ({variant}) failed its self-test: {failure}. {_WAY_OUT}"
        )


def compile_storage(target: KernelTarget, case: LayerCase) -> None:
    """Compile the kernels that write and gather a layer, if this process has yet to test them."""
    if failure := _failure(target, case, partial(selftest.check_storage, target, case), True):
        raise KVCacheError(
            f'The "{target.name}" target failed its self-test: {failure}. {_WAY_OUT}'
        )


def why_no_capture(target: Target) -> str:
    """Why this target's launches must not go into a trace, or "" if they may."""
    if not isinstance(target, KernelTarget):
        return 'the shapes of "ops" change at every step'
    check = partial(selftest.check_ordering, target, selftest.RACE_REPEATS, captured=True)
    failure = _failure(target, "ordering under capture", check)
    return f"the kernels failed their self-test under capture: {failure}" if failure else ""


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _first_failure(target: KernelTarget, cases: Sequence[LayerCase]) -> str | None:
    checks: dict[object, Callable[[], None]] = {}
    if not is_tested("mlx", version := memo.mlx_version()):
        _warn_once(
            "mlx",
            f"kvcache was tested on MLX {' to '.join(TESTED['mlx'])}, not on {version}. Its "
            "kernels run only if they pass their whole self-test, which is slow the first time.",
        )
        checks.update(selftest.whole(target).items())
    checks["ordering"] = partial(selftest.check_ordering, target)
    for case in cases:
        checks[case] = partial(selftest.check_storage, target, case)
        # Where not even decoding works, `ops` is quicker than gathering at every step.
        if case.attended and target.fuses(LayerSpec(1, case.format, Global())):
            variant = case.variant(target)
            checks[variant] = partial(selftest.check_attention, target, variant)
    return next(filter(None, (_failure(target, *check) for check in checks.items())), None)


def _failure(
    target: KernelTarget, subject: object, check: Callable[[], None], here: bool = False
) -> str | None:
    """Only a pass outlives the process: a failure may have been a lack of memory.

    `here` asks for a result of this process.
    """
    key = target.name, target.tuning, subject
    with suppress(KeyError):
        if not (here and key in _recalled):
            return _failures[key]
    with _lock:
        if key in _failures and not (here and key in _recalled):  # Another thread was first.
            return _failures[key]
        known, question = Memo(target.name), f"self-test of {subject!r} with {target.tuning}"
        if not here and known.recall(question) == "passed":
            _recalled.add(key)
            failure = None
        else:
            failure = _run(check)
            _recalled.discard(key)
            if failure is None:
                known.remember(question, "passed")
        _failures[key] = failure
    return failure


def _run(check: Callable[[], None]) -> str | None:
    # An error of earlier work is its owner's to see, and must not pass for a failed check.
    mx.synchronize()
    try:
        check()
    except Exception as error:  # whatever a compiler or a driver raises
        return str(error).strip()[:2000] or type(error).__name__
    return None


def race_result(
    target: KernelTarget, subject: Hashable, run: Callable[[], float], again: bool = False
) -> float | None:
    """What a race found on this machine, or None. Results steer rounding, so all processes agree.

    So no race is run that could not be remembered, and one that found no room stays without result.
    """
    key = target.name, target.tuning, subject
    if not again:
        with suppress(KeyError):
            return _races[key]
    with _lock:
        if again or key not in _races:
            question = f"race of {subject!r} with {target.tuning}"
            answer = _settled(Memo(target.name), question, run, again)
            _races[key] = answer if isinstance(answer, float) else None
        return _races[key]


def _settled(known: Memo, question: str, run: Callable[[], float], again: bool) -> object:
    if again or (known.recall(question) is None and known.remember("writable", True)):
        mx.synchronize()  # As in _run().
        answer: object
        try:
            answer = float(run())
        except (KVCacheError, RuntimeError, MemoryError):  # No room. The kernels are sound.
            answer = _NO_RESULT
        finally:
            mx.clear_cache()
        if again or known.recall(question) is None:  # Another process may have been first.
            known.remember(question, answer)
    return known.recall(question)


def raced(
    target: KernelTarget, layout: Layout, make: timing.MakeCache, again: bool = False
) -> float | None:
    """How many times as long as `ops` the target takes on this shape, or None without a race."""
    if (course := race.course(layout)) is None:
        return None
    layers, n_tokens = course
    shape = timing.shape_of([layer.spec for layer in layers], n_tokens)
    run = partial(race.run, target.name, layers, n_tokens, make)
    return race_result(target, str(shape), run, again)


def tuned(target: KernelTarget) -> KernelTarget:
    """The target with the tuning that was found best for this device, if there is one."""
    name = target.name
    with _lock:
        if name not in _tunings:
            fields = Memo(name, lasting=True).recall("tuning")
            _tunings[name] = next((t for t in tuning.candidates(name) if asdict(t) == fields), None)
        best = _on_trial.get(name, _tunings[name])
    return _configured(target, best or target.tuning, target.automatic)


def _configured(target: KernelTarget, sizes: Tuning, automatic: bool) -> KernelTarget:
    as_it_is = sizes == target.tuning and automatic == target.automatic
    return target if as_it_is else _copy(target, sizes, automatic)


@cache
def _copy(target: KernelTarget, sizes: Tuning, automatic: bool) -> KernelTarget:
    """Cached, since caches share traces only if they have the very same target."""
    target = copy(target)
    target.tuning, target.automatic = sizes, automatic
    return target


@contextmanager
def trying(name: str, candidate: Tuning) -> Iterator[None]:
    """Caches made inside keep this tuning. If it fails the self-test, no other stands in."""
    with _lock:
        try:
            _on_trial[name] = candidate
            yield
        finally:
            _on_trial.clear()


def adopt(name: str, best: Tuning) -> bool:
    """Use this tuning from now on. Returns whether it could be saved for later processes."""
    with _lock:
        _tunings[name] = best
    return Memo(name, lasting=True).remember("tuning", asdict(best))
