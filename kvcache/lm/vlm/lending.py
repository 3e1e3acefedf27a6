"""Let a model that mlx-lm runs take images, by lending its weights to mlx-vlm's code for it.

mlx-lm loads the language model of many vision checkpoints, and leaves out the rest. Text then
stays with its code, and with the weights' name that it has always had on disk. mlx-vlm's code runs
only the passes over images, on the same caches and the same arrays.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from ...model.cache import ModelCache
from ...model.probe import describe
from ...model.runner import Runner
from ...model.shifts import Shifts
from ...model.state_probe import gap
from ...spec.arguments import show_bytes
from .host import HOST
from .vision import VlmVision

_TOKENS, _FAR = [[1, 2, 3, 4, 5]], 4096
"""At a position so far on, another RoPE gives other keys."""
_MOST_UNSHARED = 0.25


def lend(runner: Runner, whole: Any) -> None:
    """`whole` is the same checkpoint from mlx-vlm's load_model(lazy=True), and is changed.

    Raises ValueError, leaving `runner` as it was, unless both store the same keys and state.
    """
    ours, theirs = getattr(runner.model, "language_model", runner.model), whole.language_model
    taken: dict[int, tuple[mx.array, Any]] = {}
    _share(ours, theirs, taken)
    # A tied matrix is one array in two places.
    theirs.update(tree_map(lambda x: taken.get(id(x), (x, x))[1], theirs.parameters()))
    lent = set(map(id, _arrays(ours)))
    n_own = sum(x.nbytes for x in _arrays(theirs) if id(x) not in lent)
    if n_own > _MOST_UNSHARED * sum(x.nbytes for x in _arrays(ours)):
        raise ValueError(
            "mlx-vlm lays this model's weights out otherwise than mlx-lm, and would need a second "
            f"copy of {show_bytes(n_own)}."
        )
    guest = Runner(theirs, HOST, {"target": "ops"})
    try:
        guest.watches = False
        if why := _difference(runner, guest):
            raise ValueError(f"mlx-vlm's code for this model cannot share its caches: {why}.")
        vision = VlmVision(whole, guest, runner)
        mx.eval(whole.parameters())
    except BaseException:
        guest.uninstall()
        raise
    if runner.guest:
        runner.guest[0].uninstall()
    runner.guest = guest, vision


def _arrays(module: Any) -> list[mx.array]:
    return [*dict(tree_flatten(module.parameters())).values()]


def _is_matrix(module: Any) -> bool:
    return (
        any(word in type(module).__name__ for word in ("Linear", "Embedding"))
        and "weight" in module
    )


def _share(ours: Any, theirs: Any, taken: dict[int, tuple[mx.array, Any]]) -> None:
    """A matrix goes over as its module, and so with its bits and its adapter."""
    if isinstance(ours, list) and isinstance(theirs, list):
        keys: Any = range(min(len(ours), len(theirs)))
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        keys = [key for key in theirs if key in ours and not key.startswith("_")]
    else:
        return
    for key in keys:
        own, other = ours[key], theirs[key]
        if isinstance(own, nn.Module) and isinstance(other, nn.Module) and _is_matrix(other):
            for name, array in dict(tree_flatten(other.parameters())).items():
                if getattr(own.get(name), "shape", None) == array.shape:
                    taken[id(array)] = array, own[name]
            theirs[key] = own
        elif isinstance(own, mx.array) and isinstance(other, mx.array):
            theirs[key] = own if own.shape == other.shape else other
        else:
            _share(own, other, taken)


def _difference(runner: Runner, guest: Runner) -> str:
    if not (runner.holds_all and guest.holds_all):
        return guest.profile.reason or "the model keeps caches of its own"
    ours, theirs = (_looks(each) for each in (runner, guest))
    if ours != theirs:
        return f"its layers are {theirs}, and mlx-lm's {ours}"
    try:
        wanted, got = _stored(runner), _stored(guest)
    except Exception as error:  # The two may differ in any way.
        return describe(error)
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in wanted]:
        return "its recurrent state has another shape"
    # A deep model in 16 bits rounds by some percent, and a mistake shows as about 100.
    allowed = 0.01 if all(x.dtype == mx.float32 for x in wanted) else 0.25
    distance = float(gap(got, wanted))
    return "" if distance <= allowed else f"its keys or values differ by {distance:.0%}"


def _looks(runner: Runner) -> Any:
    recurrence = runner.setup.recurrence
    shared = sorted(runner.profile.habits.shared_layers)
    return runner.profile.shape, shared, recurrence and recurrence.slots


def _stored(runner: Runner) -> list[mx.array]:
    cache: ModelCache = runner.profile.trial_cache()
    cache.shifts = (Shifts([(0, _FAR)]),)
    tokens, caches = mx.array(_TOKENS), runner.layers(cache)
    runner.run(cache, tokens.shape[1], lambda: runner.logits(tokens, caches))
    rows = (x for layer in range(len(runner.profile.taken)) for x in cache.kv.read(layer))
    return [*rows, *(x for x in cache.state.arrays if x is not None)]
