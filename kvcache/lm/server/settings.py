"""What our flags and those of mlx-lm's server mean together."""

import argparse
import logging
from dataclasses import dataclass
from typing import Any

from ...spec.arguments import integer
from ...spec.layout import check_bits
from .. import private
from .stores import LateBits

DEFAULT_MODEL = "default_model"
POOL_OPTIONS = {"max_bytes", "disk", "disk_bytes"}

log = logging.getLogger("kvcache")
_NOT_GIVEN = -(2**31)
_DEFAULTS = {"prompt_cache_size": 10, "quantized_kv_start": 0, "kv_group_size": 64}
_LEAST = {
    "decode_concurrency": 1,
    "prompt_concurrency": 1,
    "prefill_step_size": 1,
    "prompt_cache_size": 0,
    "num_draft_tokens": 0,
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass
class Settings:
    flags: argparse.Namespace
    """Those of mlx-lm's server."""
    options: dict[str, Any]
    """For attach()."""
    no_pool: str
    """A flag that only has a meaning without a pool, if one was given and no pool was asked for."""
    late_bits: LateBits | None


def read(options: dict[str, Any], arguments: list[str]) -> Settings:
    unset = [f"{_flag(name)}={_NOT_GIVEN}" for name in _DEFAULTS]
    flags = private.server_flags([*unset, *arguments])
    given = {name for name in _DEFAULTS if getattr(flags, name) != _NOT_GIVEN}
    vars(flags).update({name: _DEFAULTS[name] for name in _DEFAULTS.keys() - given})
    for name, least in _LEAST.items():
        integer(_flag(name), getattr(flags, name), least)
    if "disk_bytes" in options and "disk" not in options:
        raise ValueError("--disk-bytes limits the folder that --disk names. Give that too.")

    bits = check_bits("--kv-bits", flags.kv_bits)
    unpooled = {
        "--reserve": "reserve" in options,
        "--prompt-cache-size": "prompt_cache_size" in given and flags.prompt_cache_size > 0,
        "--quantized-kv-start": bool(bits) and flags.quantized_kv_start > 0,
    }
    no_pool = " and ".join(flag for flag, holds in unpooled.items() if holds)
    if no_pool and options.keys() & POOL_OPTIONS:
        log.warning("A pool was asked for, where there is no use for %s.", no_pool)
        no_pool = ""
    if bits and "kv_group_size" in given:
        log.warning("--kv-group-size does not apply to the layers that kvcache stores.")
    if bits and no_pool and unpooled["--quantized-kv-start"]:
        late_bits = LateBits(flags.quantized_kv_start, flags.kv_group_size, bits)
        return Settings(flags, options, no_pool, late_bits)
    return Settings(flags, {"key_bits": bits, "value_bits": bits} | options, no_pool, None)
