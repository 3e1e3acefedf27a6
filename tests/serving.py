"""Start `python -m kvcache serve` on a free local port, with a tiny model or any other."""

import contextlib
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx
import openai
import tiny_models
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parent.parent


def save_tiny_model(folder, name="gemma3_text", seed=0):
    """Its words are w0 to w95, and it never stops by itself."""
    folder.mkdir(exist_ok=True)
    weights = dict(tree_flatten(tiny_models.build(name, seed).parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    config = tiny_models.config(name, max_position_embeddings=100_000)
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{i}": i for i in range(tiny_models.VOCABULARY)} | {"<end>": tiny_models.VOCABULARY}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "chat_template": "{% for m in messages %}w1 {{ m.content }} {% endfor %}w1",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@contextlib.contextmanager
def server(model, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "kvcache", "serve", "--model", str(model), *address, *flags]
    process = subprocess.Popen(command, cwd=ROOT)
    try:
        for _ in range(600):
            assert process.poll() is None, "the server exited"
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        url, direct = f"http://127.0.0.1:{port}/v1", openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(
            base_url=url, api_key="none", max_retries=0, timeout=300, http_client=direct
        )
    finally:
        process.kill()
        process.wait()


def chat(client, text, max_tokens=8, **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(
        model="default_model", messages=messages, max_tokens=max_tokens, temperature=0, **options
    )
