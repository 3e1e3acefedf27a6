"""Ask the server about pictures, before and after a restart. Exits with 1 on any fault.

By default it serves a tiny checkpoint of each vision family, or of those named, and compares each
reply's log probabilities with those of mlx-vlm's own processor and model. With --real it asks
SmolVLM-256M-Instruct two questions about a picture.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import PIL.Image
import PIL.ImageDraw
import vlm_checkpoints
from huggingface_hub import snapshot_download
from local_server import Client, Reply, finish, server_process, server_thread
from mlx.utils import tree_map
from vlm_checkpoints import Stock, content, picture, url_of

from kvcache.lm.image_files import ImageFile

REAL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = [(7 * i + 1) % 88 + 2 for i in range(64)]
_ONLY_TEXT = {str(token): -100 for token in vlm_checkpoints.SPECIAL}


class Asker:
    """Checks every reply of a tiny model against mlx-vlm."""

    def __init__(self, client: Client, stock: Stock) -> None:
        self.client, self.stock = client, stock

    def start(self, *parts: Any, n_tokens: int = 3, **more: Any) -> Any:
        body = {"messages": [{"role": "user", "content": content(*parts)}], "max_tokens": n_tokens}
        body |= {"logprobs": True, "logit_bias": _ONLY_TEXT} | more
        return self.client.send(body, "/v1/chat/completions")

    def checked(self, parts: Any, connection: Any) -> Reply:
        reply = finish(connection)
        assert reply.status == 200, reply.error
        off = mx.abs(self.stock.logprobs(parts, reply.tokens) - mx.array(reply.logprobs)).max()
        assert off < 1e-3, f"a log probability is off by {off.item():.4f}"
        return reply

    def ask(self, *parts: Any, **more: Any) -> tuple[int, int]:
        """How many tokens were reused, and how many files decoded."""
        real = ImageFile.decoded
        with mock.patch.object(ImageFile, "decoded", autospec=True, side_effect=real) as decoded:
            reply = self.checked(parts, self.start(*parts, **more))
        return reply.reused or 0, decoded.call_count


@contextlib.contextmanager
def asking(folder: Path, stock: Stock, *flags: Any) -> Iterator[Asker]:
    with server_thread("--model", folder, *flags) as server:
        yield Asker(Client(server.port), stock)


def check_reuse(folder: Path, disk: Path) -> None:
    stock, flags = Stock(folder), ("--disk", disk, "--prefill-step-size", 20, "--no-drafts")
    text, first, other = TEXT[:40], picture(1, (24, 16)), picture(2, (24, 16))
    seen = stock.inputs(text, first)["input_ids"].size - 3  # Less what closes it and the turn.
    with asking(folder, stock, *flags) as asker:
        assert asker.ask(text, first, TEXT[:12]) == (0, 1)
        n_reused, n_decoded = asker.ask(text, first, TEXT[20:32])
        assert n_reused >= seen and n_decoded == 0, "a second question"
        n_reused, n_decoded = asker.ask(text, other, TEXT[:12])
        assert len(text) <= n_reused <= len(text) + 3 and n_decoded == 1, "another image"
    with asking(folder, stock, *flags) as asker:
        n_reused, n_decoded = asker.ask(text, first, TEXT[40:52], picture(3), TEXT[:2])
        assert n_reused >= seen and n_decoded == 1, "after a restart"


def check_tiny(names: list[str]) -> bool:
    faults = 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check_reuse(vlm_checkpoints.save(Path(folder, "model"), name), Path(folder, "disk"))
                print(f"{name}: right, and reused", flush=True)
            except AssertionError as error:
                print(f"{name}: WRONG: {error}", flush=True)
                faults += 1
    return not faults


def _for_a_cpu(folder: Path) -> Path:
    """One tile and not 17, in float32, which alone is quick there."""
    files = snapshot_download(REAL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    shutil.copytree(files, folder, copy_function=lambda source, to: Path(to).symlink_to(source))
    settings = json.loads((file := folder / "preprocessor_config.json").read_text())
    file.unlink()
    file.write_text(json.dumps(settings | {"do_image_splitting": False}))
    weights = mx.load(str(file := folder / "model.safetensors"))
    mx.eval(weights := tree_map(lambda x: x.astype(mx.float32), weights))
    file.unlink()
    mx.save_safetensors(str(file), weights, {"format": "pt"})
    return folder


def check_real() -> bool:
    image = PIL.Image.new("RGB", (256, 256), "white")
    PIL.ImageDraw.Draw(image).ellipse((48, 48, 208, 208), "red")
    shown, right = {"type": "image_url", "image_url": {"url": url_of(image)}}, []

    def ask(client: Client, question: str, answer: str, n_reused: int) -> None:
        parts = [shown, {"type": "text", "text": f"{question} Answer with one word."}]
        reply = client.chat([{"role": "user", "content": parts}], 2, temperature=0)
        text, usage = reply.body["choices"][0]["message"]["content"], reply.body["usage"]
        print(f"{question} {text!r}: {reply.reused} of {usage['prompt_tokens']} reused", flush=True)
        right.append(answer in text.lower() and (reply.reused or 0) >= n_reused)

    with tempfile.TemporaryDirectory() as folder:
        flags = "--model", _for_a_cpu(Path(folder, "model")), "--disk", Path(folder, "disk")
        with server_process(*flags, "--no-drafts") as (client, process):
            ask(client, "What color is the circle?", "red", 0)
            ask(client, "Which shape is in the picture?", "circle", 64)
            process.terminate()
            process.wait()
        with server_process(*flags, "--no-drafts") as (client, _):
            ask(client, "Which color does the shape have?", "red", 64)
    return all(right)


if __name__ == "__main__":
    names = sys.argv[1:] or [*vlm_checkpoints.FAMILIES]
    sys.exit(not (check_real() if names == ["--real"] else check_tiny(names)))
