"""`kvcache serve`: a server for agents. It takes the flags of mlx-lm's too."""

import argparse
import json
import logging
import os
import re
from typing import Any

import mlx.core as mx

from ..spec.arguments import integer, show_bytes
from ..spec.layout import check_bits
from . import options

HELP = "serve a model over HTTP"

log = logging.getLogger("kvcache")
_POOL_OPTIONS = {"max_bytes", "disk", "disk_bytes"}
_LEVELS = "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"
_STORED_PROMPTS, _GROUP_SIZE = 10, 64
_LEAST = {
    "decode_concurrency": 1,
    "prompt_concurrency": 1,
    "prefill_step_size": 1,
    "prompt_cache_size": 0,
    "num_draft_tokens": 0,
    "max_tokens": 1,
}


def _size_or_zero(text: str) -> int:
    return 0 if re.fullmatch(r"[0.]+ ?[a-z]*", text, re.I) else options.size(text)


def _names(text: str) -> list[str]:
    return text.split(",")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--model", help="a folder or a repository id; default: what each request names")
    add("--adapter-path", metavar="FOLDER", help="LoRA weights to apply to --model")
    add("--draft-model", help="a small model that guesses tokens; it changes no reply")
    add("--num-draft-tokens", type=int, default=3, help="its most guesses at a time; default: 3")
    add("--trust-remote-code", action="store_true", help="run code from the model's folder")
    add("--pipeline", action="store_true", help="give each rank some layers, not a slice of each")

    add = parser.add_argument_group("listening").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=int, default=8080, help="default: 8080")
    add("--allowed-origins", type=_names, default="*", help="sites that may call it: a,b; or *")
    add("--api-key", help="required on every route but /health; default: $KVCACHE_API_KEY")
    add("--log-level", choices=_LEVELS, default="INFO")

    add = parser.add_argument_group("defaults for requests").add_argument
    add("--temp", type=float, help="default: 0")
    add("--top-p", type=float, help="default: 1")
    add("--top-k", type=int, help="default: 0, for no limit")
    add("--min-p", type=float, help="default: 0")
    add(
        "--generation-config",
        action="store_true",
        help="take those four from the model's generation_config.json, unless they are given",
    )
    add("--max-tokens", type=int, help="default: none for a chat, and 512 for a text completion")
    add("--chat-template", default="", metavar="JINJA", help="in place of the model's")
    add("--chat-template-args", type=json.loads, default={}, metavar="JSON", help="its variables")
    add(
        "--use-default-chat-template",
        action="store_true",
        help="has no effect: a model without a template always gets a plain one",
    )

    add = parser.add_argument_group("scheduling").add_argument
    add("--decode-concurrency", type=int, default=32, help="replies at a time; default: 32")
    add("--prompt-concurrency", type=int, default=8, help="prompts at a time; default: 8")
    add("--prefill-step-size", type=int, default=2048, help="tokens in a chunk; default: 2048")
    add("--no-drafts", action="store_true", help="decode one token in each pass")
    add("--no-compute-ahead", action="store_true", help="compute no next turn while idle")

    cache: Any = parser.add_argument_group("the cache")
    options.add_attach_flags(cache)
    add = cache.add_argument
    add("--kv-bits", type=int, help="8 or 4: --key-bits and --value-bits together")
    add(
        "--prompt-cache-bytes",
        type=_size_or_zero,
        help="the most that stored prompts may take; default: a quarter of RAM, or --max-bytes",
    )
    add(
        "--wired-limit",
        type=_size_or_zero,
        help="the most that macOS may not page out; 0: none; default: the GPU's working set",
    )
    add("--prompt-cache-size", type=int, help="store so many prompts, without a pool; 0: none")
    add("--quantized-kv-start", type=int, help="begin --kv-bits at this token, without a pool")
    add("--kv-group-size", type=int, help="for --quantized-kv-start; default: 64")


def engine_settings(args: argparse.Namespace) -> Any:
    """What the flags mean together."""
    from ..engine.settings import Settings
    from ..lm.driver import LateBits

    for name, least in _LEAST.items():
        if (value := getattr(args, name)) is not None:
            integer(f"--{name.replace('_', '-')}", value, least)
    given = options.attach_options(args)
    if "disk_bytes" in given and "disk" not in given:
        raise ValueError("--disk-bytes limits the folder that --disk names. Give that too.")
    bits = check_bits("--kv-bits", args.kv_bits)
    late = bool(bits) and (args.quantized_kv_start or 0) > 0
    unpooled = {
        "--reserve": "reserve" in given,
        "--prompt-cache-size": args.prompt_cache_size,
        "--quantized-kv-start": late,
    }
    no_pool = " and ".join(flag for flag, holds in unpooled.items() if holds)
    if no_pool and given.keys() & _POOL_OPTIONS:
        log.warning("A pool was asked for, where there is no use for %s.", no_pool)
        no_pool = ""
    if bits and args.kv_group_size is not None:
        log.warning("--kv-group-size does not apply to the layers that kvcache stores.")
    late_bits = None
    if bits and late and no_pool:
        late_bits = LateBits(args.quantized_kv_start, args.kv_group_size or _GROUP_SIZE, bits)
    n_stored = args.prompt_cache_size
    return Settings(
        options=given if late_bits else {"key_bits": bits, "value_bits": bits} | given,
        no_pool=no_pool,
        late_bits=late_bits,
        decode_concurrency=args.decode_concurrency,
        prompt_concurrency=args.prompt_concurrency,
        prefill_step_size=args.prefill_step_size,
        prompt_cache_size=_STORED_PROMPTS if n_stored is None else n_stored,
        prompt_cache_bytes=args.prompt_cache_bytes,
        drafts=not args.no_drafts,
        compute_ahead=not args.no_compute_ahead,
        pipeline=args.pipeline,
        trust_remote_code=args.trust_remote_code,
    )


def server_config(args: argparse.Namespace) -> Any:
    from ..server.bodies import Body
    from ..server.config import ServerConfig
    from ..server.errors import Refusal

    given = {
        "temperature": args.temp,
        "top_p": args.top_p,
        "top_k": args.top_k,
        "min_p": args.min_p,
    }
    try:
        Body.read(given | {"chat_template_kwargs": args.chat_template_args})
    except Refusal as refusal:
        raise ValueError(f"A default for requests is wrong. {refusal}") from None
    if (key := os.environ.get("KVCACHE_API_KEY") if args.api_key is None else args.api_key) == "":
        raise ValueError("The API key is empty. Give one, or leave --api-key and its variable out.")
    return ServerConfig(
        model=args.model,
        adapter=args.adapter_path,
        draft=args.draft_model,
        trust_remote_code=args.trust_remote_code,
        host=args.host,
        port=args.port,
        allowed_origins=args.allowed_origins,
        api_key=key,
        sampling={name: value for name, value in given.items() if value is not None},
        use_generation_config=args.generation_config,
        max_tokens=args.max_tokens,
        n_draft=args.num_draft_tokens,
        chat_template=args.chat_template,
        template_arguments=args.chat_template_args,
    )


def _set_up_process(args: argparse.Namespace) -> None:
    """The log, and the wired limit, which keeps macOS from paging the weights out."""
    logging.basicConfig(level=args.log_level, format="%(asctime)s - %(levelname)s - %(message)s")
    if most := int(mx.device_info().get("max_recommended_working_set_size", 0)):
        if (wired := most if args.wired_limit is None else args.wired_limit) > most:
            raise ValueError(
                f"--wired-limit is {show_bytes(wired)}, but macOS allows {show_bytes(most)}. "
                "Give less, or raise the system's iogpu.wired_limit_mb."
            )
        mx.set_wired_limit(wired)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    from ..lm import private

    private.check_server()  # before the imports that would fail
    from ..server.serving import serve

    _set_up_process(args)
    serve(engine_settings(args), server_config(args))
    return 0
