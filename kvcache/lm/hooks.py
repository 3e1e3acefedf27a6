"""What attach() changes on the model object itself."""

import copyreg
import functools
from typing import Any, NoReturn

from . import callers, hosts


class _AttachedClass(type):
    """Pickle asks a class's own class how to write it, where deepcopy does not."""


def _refuse_pickling(attached_class: type) -> NoReturn:
    raise TypeError(
        f"An attached {attached_class.__name__} cannot be pickled, since its caches live in this "
        "process. Call kvcache.lm.detach(model) first, and attach() the unpickled one."
    )


copyreg.pickle(_AttachedClass, _refuse_pickling)


def attachment_of(model: Any) -> Any:
    return vars(hosts.language_model_of(model)).get("_kvcache")


def hook(model: Any, attachment: Any) -> None:
    own_class = attachment.model_class

    @functools.wraps(own_class.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = vars(self)["_kvcache"]
        # copy.copy() gives another object with the same attributes, which nothing has probed.
        return (
            own.called(args, kwargs)
            if own.model is self
            else own_class.__call__(self, *args, **kwargs)
        )

    namespace: dict[str, Any] = {"__call__": call, "__module__": own_class.__module__}
    own_layers = getattr(own_class, "layers", None)
    n_caches = len(attachment.stock_caches()) if attachment.setup.stores else 0
    if n_caches and isinstance(own_layers, property) and len(model.layers) != n_caches:

        def layers(self: Any) -> Any:
            return range(n_caches) if callers.is_splitting_caches() else own_layers.__get__(self)

        namespace["layers"] = own_layers.getter(layers)
    added = {"_kvcache": attachment, "_kvcache_replaced": vars(model).get("make_cache")}
    if attachment.setup.stores or attachment.own_make_cache is not None:
        added["make_cache"] = attachment.make_cache
    if getattr(own_class, "supports_rotating_kv_cache", False):  # mlx-vlm would skip make_cache().
        namespace["supports_rotating_kv_cache"] = not attachment.setup.stores
    vars(model).update(added)
    # Python looks __call__ up on the class, and other models share the original.
    attached_class = _AttachedClass(own_class.__name__, (own_class,), namespace)
    object.__setattr__(model, "__class__", attached_class)


def unhook(model: Any, attachment: Any) -> None:
    object.__setattr__(model, "__class__", attachment.model_class)
    if (replaced := vars(model).get("_kvcache_replaced")) is not None:
        vars(model)["make_cache"] = replaced
    else:
        vars(model).pop("make_cache", None)
    del vars(model)["_kvcache"], vars(model)["_kvcache_replaced"]
