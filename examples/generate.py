"""Stream text from a real model through kvcache."""

import argparse
import sys
from pathlib import Path

from mlx_lm import load, stream_generate
from mlx_lm.models.cache import make_prompt_cache

import kvcache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--window", type=int, help="attend to at most this many tokens")
    parser.add_argument("--keep", type=int, help="first tokens that the window never evicts")
    parser.add_argument("--key-bits", type=int, choices=(8, 4))
    parser.add_argument("--value-bits", type=int, choices=(8, 4))
    parser.add_argument("--recent", type=int, help="with bits: newest tokens kept exact; use 64")
    args = parser.parse_args()
    for flag, value in (("--max-tokens", args.max_tokens), ("--window", args.window)):
        if value is not None and value < 1:
            parser.error(f"{flag} must be at least 1, not {value}")

    try:
        model, tokenizer = load(str(Path(args.model).expanduser()))[:2]
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {args.model}, as a folder or from Hugging Face: {error}")
    prompt = args.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)

    try:
        report = kvcache.lm.attach(
            model,
            window=args.window,
            keep=args.keep,
            key_bits=args.key_bits,
            value_bits=args.value_bits,
            recent=args.recent,
        )
        print(report, end="\n\n")
        cache = make_prompt_cache(model)  # Optional: kept only to print its size.
        for response in stream_generate(
            model, tokenizer, prompt, args.max_tokens, prompt_cache=cache
        ):
            print(response.text, end="", flush=True)
    except (ValueError, kvcache.KVCacheError) as error:
        sys.exit(f"error: {error}")
    size = sum(layer.nbytes for layer in cache) / 2**20
    print(
        f"\n\n{response.generation_tps:.1f} tokens/s, cache {size:.2f} MiB, target {report.target}"
    )


if __name__ == "__main__":
    main()
