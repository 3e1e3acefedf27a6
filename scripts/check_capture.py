"""How far a real model's logits are from float32's: on mlx-lm's cache, and through traces."""

import argparse
import sys

import mlx.core as mx
import real_model
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache

from kvcache.lm.driver import Copies, Driver

_MOST = 1.5  # times stock's error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--tokens", type=int, default=200)
    args = parser.parse_args()
    name = args.model or real_model.name()
    (model, tokenizer), exact = load(name), load(name)[0]
    exact.set_dtype(mx.float32)
    question = [{"role": "user", "content": "Explain at length how a lighthouse works."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)

    driver = Driver(load(name)[0], {}, {"max_bytes": "1GB", "grow": True}, Copies(0))
    if why := driver.why_uncaptured():
        sys.exit(f"Decoding is not captured, since {why}.")
    cache, tokens, captured = driver.new_cache(), list(prompt), []
    cache.forward(mx.array([prompt[:-1]]), n_logits=0)
    for _ in range(args.tokens):
        captured.append(cache.forward(mx.array([tokens[-1:]])))
        tokens.append(captured[-1].argmax().item())
    print(driver, repr(tokenizer.decode(tokens[len(prompt) :])[:200]), sep="\n")

    caches = make_prompt_cache(model)
    model(mx.array([prompt[:-1]]), cache=caches)
    stock = [model(mx.array([[token]]), cache=caches) for token in tokens[len(prompt) - 1 : -1]]
    wanted = exact(mx.array([tokens[:-1]]))[:, len(prompt) - 1 :]
    ours, theirs = (
        (mx.linalg.norm(mx.concatenate(logits, axis=1) - wanted) / mx.linalg.norm(wanted)).item()
        for logits in (captured, stock)
    )
    print(f"Error against float32: captured {ours:.5f}, stock {theirs:.5f}, {ours / theirs:.2f}x")
    sys.exit(not ours <= _MOST * theirs)


if __name__ == "__main__":
    main()
