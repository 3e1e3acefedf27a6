"""Choose what runs the operations, and prove on first use that it works and is worth using."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import asdict
from functools import partial

import mlx.core as mx

from ..errors import KVCacheError
from ..spec.arguments import TARGETS, requested_target
from ..spec.layout import Layout
from ..spec.versions import TESTED, is_tested
from . import memo, race, selftest, timing, tuning
from .base import Target
from .kernels import KernelTarget
from .memo import Memo
from .ops import OpsTarget
from .selftest import Use
from .tuning import Tuning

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
_on_trial: dict[str, Tuning] = {}
_warned: set[str] = set()
_lock = threading.RLock()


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
    return resolve(name, list(map(Use.of, layout.kinds, piece_tokens)))


def for_cache(name: str | None, layout: Layout, make: timing.MakeCache) -> Target:
    """The target for contiguous storage. `make` is KVCache, for the race on first use."""
    target = resolve(name, list(map(Use.of, layout.kinds)))
    if isinstance(target, KernelTarget) and requested_target(name) is None:
        ratio = raced(target, layout, make)
        if ratio is not None and ratio >= race.CLEAR_LOSS:
            return _Substitute(
                f'the "{target.name}" kernels took {ratio:.1f} times as long as stock attention '
                "on this device"
            )
    return target


def resolve(name: str | None, uses: Sequence[Use] = ()) -> Target:
    """A target that has passed its self-test for these uses.

    One that was chosen automatically falls back to `ops` if it fails; a named one raises.
    """
    target = untested(name)
    if not isinstance(target, KernelTarget):
        return target
    with _lock:
        # A tuning that suits one head size may be too large for another.
        runners = [tuned(target)] if _on_trial else dict.fromkeys([tuned(target), target])
    for runner in runners:
        with _lock:
            failure = _first_failure(runner, uses)
        if failure is None:
            return runner
    failed = f'"{target.name}" target failed its self-test: {failure}'
    if requested_target(name) is not None:
        raise KVCacheError(f'The {failed}. Use target="ops", and run `python -m kvcache check`.')
    _warn_once(target.name, f'The {failed}. Falling back to "ops".')
    return _Substitute(f"the {failed.splitlines()[0]}")


def why_no_capture(target: Target) -> str:
    """Why this target's launches must not go into a trace, or "" if they may."""
    if not isinstance(target, KernelTarget):
        return 'the shapes of "ops" change at every step'
    check = partial(selftest.check_ordering, target, selftest.RACE_REPEATS, captured=True)
    with _lock:
        failure = _failure(target, "ordering under capture", check)
    return f"the kernels failed their self-test under capture: {failure}" if failure else ""


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _first_failure(target: KernelTarget, uses: Sequence[Use]) -> str | None:
    checks: dict[object, Callable[[], None]] = {}
    if not is_tested("mlx", version := memo.mlx_version()):
        _warn_once(
            "mlx",
            f"kvcache was tested on MLX {' to '.join(TESTED['mlx'])}, not on {version}. Its "
            "kernels run only if they pass their whole self-test, which is slow the first time.",
        )
        checks.update(selftest.whole(target).items())
    checks["ordering"] = partial(selftest.check_ordering, target)
    checks.update((use, partial(selftest.check_use, target, use)) for use in uses)
    return next(filter(None, (_failure(target, *check) for check in checks.items())), None)


def _failure(target: KernelTarget, subject: object, check: Callable[[], None]) -> str | None:
    """Only a pass outlives the process: a failure may have been a lack of memory."""
    key = target.name, target.tuning, subject
    with suppress(KeyError):
        return _failures[key]
    known, question = Memo(target.name), f"self-test of {subject} with {target.tuning}"
    try:
        if known.recall(question) != "passed":
            check()
            known.remember(question, "passed")
        _failures[key] = None
    except Exception as error:  # whatever a compiler or a driver raises
        _failures[key] = str(error).strip()[:2000] or type(error).__name__
    return _failures[key]


def raced(
    target: KernelTarget, layout: Layout, make: timing.MakeCache, again: bool = False
) -> float | None:
    """How many times as long as `ops` the target takes on this shape, or None without a race."""
    key = target.name, target.tuning, *layout.kinds, *layout.kind_of
    with _lock:
        if not again:
            with suppress(KeyError):
                return _races[key]
        _races[key] = _race(target, layout, make, again)
        return _races[key]


def _race(
    target: KernelTarget, layout: Layout, make: timing.MakeCache, again: bool
) -> float | None:
    if (course := race.course(layout)) is None:
        return None
    layers, n_tokens = course
    shape = timing.shape_of([layer.spec for layer in layers], n_tokens)
    known, question = Memo(target.name), f"race of {shape} with {target.tuning}"
    ratio = None if again else known.recall(question)
    if not isinstance(ratio, float):
        try:
            ratio = race.run(target.name, layers, n_tokens, make)
        except (KVCacheError, RuntimeError, MemoryError):  # No room. The kernels are sound.
            return None
        finally:
            mx.clear_cache()
        known.remember(question, ratio)
    return ratio


def tuned(target: KernelTarget) -> KernelTarget:
    """The target with the tuning that was found best for this device, if there is one."""
    name = target.name
    with _lock:
        if name not in _tunings:
            fields = Memo(name, lasting=True).recall("tuning")
            _tunings[name] = next((t for t in tuning.candidates(name) if asdict(t) == fields), None)
        best = _on_trial.get(name, _tunings[name])
    if best is None or best == target.tuning:
        return target
    target = copy(target)
    target.tuning = best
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
