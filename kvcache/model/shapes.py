"""Which cache shapes suit a model."""

from typing import Any

from ..spec.arguments import integer, one_each
from ..spec.layout import Layout
from .probe import Profile

KEPT_BY_MAX_KV_SIZE = 4  # as in mlx-lm


def narrowed(profile: Profile, limit: Any, keep: Any) -> dict[str, Any]:
    """The model's shape with no window above `limit`. `keep` goes to the layers that it narrows."""
    n_layers = profile.shape["n_layers"]
    own = list(zip(profile.shape["window"], profile.shape["keep"], strict=True))
    limits = one_each("window", limit, n_layers, "layer")
    keeps = one_each("keep", keep, n_layers, "layer")
    chosen = []
    for (window, kept), most, first in zip(own, limits, keeps, strict=True):
        if most is None:
            chosen.append((window, first or kept))
        elif integer("window", most, 1) < (window or most + 1):
            chosen.append((most, first))
        else:
            chosen.append((window, kept))
    indexed = (i for i, dim in enumerate(profile.shape.get("index_dim", ())) if dim)
    if any(chosen[layer] != own[layer] for layer in (*indexed, *profile.habits.chunked_layers)):
        raise ValueError(
            f"A `window` or `max_kv_size` of {limit}, or a `keep` of {keep}, cannot be honoured: "
            "the model's sparse or chunked layers decide by themselves which tokens they see. "
            "Leave these out."
        )
    shares_masks = not profile.routed or profile.habits.shared_layers
    if shares_masks and len(set(zip(own, chosen, strict=True))) > len(set(own)):
        raise ValueError(
            f"`window` is {limit}, but this model's attention shares one mask among layers of "
            "a kind. Give them all one window."
        )
    return profile.shape | {"window": [w for w, _ in chosen], "keep": [k for _, k in chosen]}


def mismatch(
    found: Layout, caches: list[Any], profile: Profile, attached: Layout | None
) -> str | None:
    """Why a cache of this layout, among these leaves of a list, is not this model's."""
    # A file may have chunked layers in the host's own caches, which then stay as they are.
    kept = [type(cache) is profile.host.chunked_cache for cache in caches]
    short = attached is None or len(caches) < profile.n_caches
    layers = [i for i, place in enumerate(profile.taken or [0]) if not (short or kept[place])]
    if attached is None or found.n_layers != len(layers):
        return f"{found.n_layers} layers against the model's {len(profile.taken)}"
    for own_layer, layer in enumerate(layers):
        got, wanted = found.layers[own_layer], attached.layers[layer]
        pairs: dict[str, tuple[Any, Any]] = {
            "n_kv_heads": (got.heads, wanted.heads),
            "head_dim": (got.format.key_dim, wanted.format.key_dim),
            "value_dim": (got.format.value_dim, wanted.format.value_dim),
            "index_dim": (found.index_dim(own_layer), attached.index_dim(layer)),
            "index_group": (found.index_group, attached.index_group),
        }
        window, own = got.retention.window, profile.shape["window"][layer]
        from_max_kv_size = got.retention.keep == KEPT_BY_MAX_KV_SIZE and (window or 0) <= (
            own or 2**62
        )
        if window != own and not from_max_kv_size:
            pairs["window"] = window, wanted.retention.window
        for name, (mine, theirs) in pairs.items():
            if mine != theirs:
                return f"{name} {mine} against the model's {theirs} in layer {layer}"
    return None
