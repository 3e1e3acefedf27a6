"""Choose what runs the operations, and prove on first use that it works."""

import threading
import warnings
from collections.abc import Iterable

import mlx.core as mx

from ..errors import KVCacheError
from ..spec.arguments import TARGETS, requested_target
from ..spec.formats import Format
from . import selftest
from .base import Target
from .kernels import KernelTarget
from .ops import OpsTarget

_targets: dict[str, Target] = {
    "metal": KernelTarget("metal"),
    "cuda": KernelTarget("cuda"),
    "ops": OpsTarget(),
}
_failures: dict[tuple[str, Format | None, bool], str | None] = {}
_warned: set[str] = set()
_lock = threading.RLock()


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


def resolve(name: str | None, formats: Iterable[Format] = (), paged: bool = False) -> Target:
    """A target that has passed its self-test for these formats.

    One that was chosen automatically falls back to `ops` if it fails; a named one raises.
    """
    target = untested(name)
    if not isinstance(target, KernelTarget):
        return target
    for record_format in (None, *formats):
        failure = _failure(target, record_format, paged and record_format is not None)
        if failure is None:
            continue
        message = f'The "{target.name}" target failed its self-test: {failure}.'
        if requested_target(name) is not None:
            raise KVCacheError(f'{message} Use target="ops", and run `python -m kvcache check`.')
        if target.name not in _warned:
            _warned.add(target.name)
            warnings.warn(f'{message} Falling back to "ops".', RuntimeWarning, stacklevel=3)
        return _targets["ops"]
    return target


def _failure(target: KernelTarget, record_format: Format | None, paged: bool) -> str | None:
    key = target.name, record_format, paged
    with _lock:
        if key not in _failures:
            try:
                if record_format is None:
                    selftest.check_ordering(target)
                else:
                    selftest.check_format(target, record_format, paged)
                _failures[key] = None
            except Exception as error:  # whatever a compiler or a driver raises
                _failures[key] = str(error).strip()[:2000] or type(error).__name__
        return _failures[key]
