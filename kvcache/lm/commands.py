"""Run mlx-lm's command-line programs on attached models.

Each of them calls a `load` of its own module. While it runs, that is one which attaches too.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import CacheFileError
from ..spec.device import free_memory
from ..spec.layout import check_bits
from .attachment import attach, detach
from .hooks import attachment_of
from .layers import model_caches_in

_ROLLBACK = 16  # attach()'s default
_FIXED_BY_A_FILE = ("key_bits", "value_bits", "recent", "window", "keep")
_NOT_FROM_A_FILE = ("max_bytes", "draft_model")
_NOT_FROM_DISK = ("prompt_cache_file", "draft_model", "image")


def run_command(name: str, options: dict[str, Any], arguments: list[str]) -> None:
    """`options` are attach()'s, and `arguments` the command's own."""
    module = _import(name)
    with ExitStack() as stack:
        _replace(stack, sys, "argv", [f"kvcache run {name}", *arguments])
        flags = vars(module.setup_arg_parser().parse_args()) if name != "evaluate" else {}
        loader = _Loader(_checked(name, options, flags), stack, flags.get("kv_bits"))
        for function, wrap in (
            ("load", loader.attaching),
            ("sharded_load", loader.attaching),
            ("load_prompt_cache", loader.checking),
        ):
            if hasattr(module, function):
                _replace(stack, module, function, wrap(getattr(module, function)))
        if "disk" in options:
            _replace(stack, module, "stream_generate", _reusing(module.stream_generate))
        module.main()


def _replace(stack: ExitStack, module: ModuleType, name: str, value: Any) -> None:
    stack.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, value)


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"mlx_lm.{name}")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'mlx-lm\'s {name} needs {error.name}. Run: pip install "mlx-lm[{name}]"'
        ) from None


def _checked(name: str, options: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """mlx-lm would come upon these mistakes only thousands of tokens later."""
    pooled = options.keys() & {"max_bytes", "disk"}
    if "disk_bytes" in options and "disk" not in options:
        raise ValueError("--disk-bytes limits the folder that --disk names. Give that too.")
    if name == "generate" and flags.get("prompt_cache_file"):
        if clash := next(filter((flags | options).get, _NOT_FROM_A_FILE), None):
            raise ValueError(
                f"--prompt-cache-file does not go with --{clash.replace('_', '-')}. Leave one out."
            )
    elif (file := flags.get("prompt_cache_file")) and not Path(file).parent.is_dir():
        raise FileNotFoundError(f"There is no folder {Path(file).parent} to write {file} in.")
    if "disk" in options:
        if name != "generate":
            raise ValueError(f"Only `run generate` looks prompts up. Leave --disk out of {name}.")
        if clash := next(filter(flags.get, _NOT_FROM_DISK), None):
            raise ValueError(f"--disk does not go with --{clash.replace('_', '-')}. Leave one out.")
    if flags.get("max_kv_size") and (pooled or "window" in options):
        raise ValueError(
            "--max-kv-size does not go with --window or a pool. "
            f"Pass --window {flags['max_kv_size']} --keep 4 instead."
        )
    if (bits := check_bits("--kv-bits", flags.get("kv_bits"))) and pooled:
        raise ValueError(
            f"A pool cannot turn to --kv-bits {bits} part-way. "
            f"Pass --key-bits {bits} --value-bits {bits} instead."
        )
    if flags.get("draft_model"):
        n_drafted = flags["num_draft_tokens"]
        options = {"rollback": max(n_drafted, _ROLLBACK)} | options
        if options["rollback"] < n_drafted:
            raise ValueError(
                f"--rollback is {options['rollback']}, but must cover the {n_drafted} draft tokens."
            )
    return options


class _Loader:
    def __init__(self, options: dict[str, Any], stack: ExitStack, kv_bits: int | None) -> None:
        self._options, self._stack, self._kv_bits = options, stack, kv_bits
        self._models: list[Any] = []

    def attaching(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            loaded, options, label = load(*args, **kwargs), self._options, ""
            if self._models:  # The budget and the formats are the main model's.
                options = {k: options[k] for k in ("rollback", "target") if k in options}
                label = ", for the draft model"
            if "disk" in options and "max_bytes" not in options:
                options = options | {"max_bytes": free_memory() // 2, "grow": True}
            self._stack.callback(detach, loaded[0])
            _say(f"{attach(loaded[0], **options)}{label}")
            self._models.append(loaded[0])
            return loaded

        return wrapper

    def checking(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(path: str, **kwargs: Any) -> Any:
            try:
                caches, metadata = load(path, **kwargs)
            except (RuntimeError, ValueError, KeyError, IndexError) as error:
                raise CacheFileError(
                    f"Cannot read {path} as a prompt cache ({error}). "
                    "`kvcache run cache_prompt` writes one."
                ) from None
            ours = model_caches_in(caches)
            saved = ours[0].kv.options if ours else {}
            for name in _FIXED_BY_A_FILE:
                if name in self._options and self._options[name] != _largest(saved.get(name)):
                    raise ValueError(
                        f"{path} was not saved with --{name.replace('_', '-')} "
                        f"{self._options[name]}. Leave that out, or write the file again with it."
                    )
            bits = {saved.get("key_bits"), saved.get("value_bits")}
            if self._kv_bits and any(bits) and bits != {self._kv_bits}:
                raise ValueError(
                    f"{path} was not saved with --kv-bits {self._kv_bits}. Leave that out, or "
                    "write the file again with it."
                )
            if not ours:
                _say(
                    f"kvcache: {path} holds mlx-lm's own cache, which this run goes on with. "
                    "`kvcache run cache_prompt` writes one of kvcache's."
                )
            return caches, metadata

        return wrapper


def _reusing(stream_generate: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    """Start from what the model's pool has of the prompt, and store it with the reply."""

    def wrapper(model: Any, tokenizer: Any, prompt: list[int], **kwargs: Any) -> Iterator[Any]:
        attachment: Any = attachment_of(model)
        tokens = list(prompt)
        cache = attachment.open(tokens)
        kwargs["prompt_cache"], n_reused = attachment.layers(cache), cache.offsets[0]
        _say(f"kvcache: reused {n_reused:,} of {len(tokens):,} tokens")
        with attachment.pool:
            for response in stream_generate(model, tokenizer, tokens[n_reused:], **kwargs):
                if len(tokens) == len(prompt):  # The reply may be stopped.
                    attachment.release_list(kwargs["prompt_cache"], tokens)
                tokens.append(response.token)
                yield response
            attachment.release_list(kwargs["prompt_cache"], tokens)

    return wrapper


def _largest(option: Any) -> Any:
    """Of an option that may differ by layer. No window is the widest."""
    if not isinstance(option, list):
        return option
    return None if None in option else max(option)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
