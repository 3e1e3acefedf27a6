"""Whether a real model gives the same bits twice through the engine. It means most on a GPU."""

import argparse
import dataclasses
import queue
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import real_model

from kvcache.engine import events
from kvcache.engine.engine import Engine
from kvcache.engine.request import ModelKey, Request, Sampling
from kvcache.engine.settings import Settings
from kvcache.lm.text import TextSource, load_text


@contextmanager
def running(**options: Any) -> Iterator[Engine]:
    def run() -> None:
        with closing(engine):
            engine.run()

    engine = Engine(Settings(options=options))
    (thread := threading.Thread(target=run)).start()
    try:
        yield engine
    finally:
        engine.stop()
        thread.join()


def replies(engine: Engine, requests: list[Request], together: bool = False) -> list[Any]:
    """Each one's tokens and log probabilities."""

    def start(request: Request) -> Any:
        engine.submit(request, (heard := queue.SimpleQueue()).put)
        return heard

    def finish(heard: Any) -> Any:
        said = []
        while not isinstance(event := heard.get(), events.Finished):
            if isinstance(event, events.Failed):
                raise event.error
            if isinstance(event, events.Generated):
                said += zip(event.tokens, event.logprobs, strict=True)
        return said

    return [*map(finish, [*map(start, requests)] if together else map(start, requests))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    key = ModelKey(args.model or real_model.name())
    tokenizer, source = (
        load_text(TextSource(key.model)).tokenizer,
        Path(argparse.__file__).read_text(),
    )
    plain, shorter = [], []
    for i in range(args.requests):
        text = source[5000 * i :][: 2600 + 150 * i] + "\n\nExplain this code, and quote from it."
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True
        )
        plain.append(Request(key, prompt, max_tokens=args.tokens, logprobs=0))
        shorter.append(Request(key, [*prompt[:-40], 5], max_tokens=2, seed=0, logprobs=0))
    seeded = [dataclasses.replace(r, seed=i, sampling=Sampling(0.8)) for i, r in enumerate(plain)]
    apart = [dataclasses.replace(request, namespace="apart") for request in seeded]
    found = {}
    with tempfile.TemporaryDirectory() as disk:
        with running(disk=disk) as engine:
            first, cold = replies(engine, plain), replies(engine, apart)
            found["repeated, from memory"] = first, replies(engine, plain)
            replies(engine, shorter)
            beside = [dataclasses.replace(request, namespace="beside") for request in plain]
            busy = replies(engine, seeded + beside, together=True)
            found["seeded, on stored prompts and beside others"] = cold, busy[: len(seeded)]
            control = first, busy[len(seeded) :]
            accepted = engine.metrics.registry.get_sample_value("kvcache_accepted_tokens_total")
            print(f"{accepted:.0f} drafted tokens were accepted.")
        with running(disk=disk) as engine:
            found["repeated, from disk"] = first, replies(engine, plain)
            found["seeded, after a restart"] = cold, replies(engine, seeded)
    for name, pair in (found | {"not promised: in a batch, without a seed": control}).items():
        print(
            f"{sum(a == b for a, b in zip(*pair, strict=True))} of {args.requests} the same: {name}"
        )
    sys.exit(any(a != b for a, b in found.values()))


if __name__ == "__main__":
    main()
