"""Which library a model is written for.

A library's entry is a module with a HOST, and the class of its ATTACHMENT. It is imported only
when a model needs it.
"""

import importlib
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ..model.host import leaves

_ENTRIES = {"mlx_lm": ".mlx_lm_host", "mlx_vlm": ".vlm.host"}


def installed() -> list[str]:
    return [name for name in _ENTRIES if sys.modules.get(name) or find_spec(name)]


def _packages(things: Iterable[Any]) -> set[str]:
    return {str(getattr(thing, "__module__", "")).partition(".")[0] for thing in things}


def language_model_of(model: Any) -> Any:
    """The module that takes the caches. mlx-vlm calls that one, and mlx-lm the whole model."""
    if "mlx_vlm" in _packages(type(model).__mro__):
        return getattr(model, "language_model", model)
    return model


def _evidence(model: Any) -> Iterator[set[str]]:
    """The surest first: a model of one's own may borrow modules from anywhere."""
    yield _packages(type(model).__mro__)
    if hasattr(model, "make_cache"):
        yield _packages(
            kind for cache in leaves(model.make_cache()) for kind in type(cache).__mro__
        )
    kinds = {kind for part in model.modules() for kind in type(part).__mro__}
    files = (sys.modules.get(kind.__module__) for kind in kinds)
    yield _packages(getattr(file, "scaled_dot_product_attention", None) for file in files)
    yield _packages(kinds)


def entry_for(model: Any) -> tuple[ModuleType, str]:
    """The entry, and if the model is of no known library a remark. It may take any's caches."""
    known = (name for packages in _evidence(model) for name in _ENTRIES if name in packages)
    name, remark = next(known, None), ""
    if name is None:
        names = " and ".join(_ENTRIES).replace("_", "-")
        name, (package,) = installed()[0], _packages([type(model)])
        remark = f"it comes from {package}, and kvcache knows the caches and attention of {names}"
    return importlib.import_module(_ENTRIES[name], __package__), remark
