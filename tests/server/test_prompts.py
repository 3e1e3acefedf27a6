"""Prompts with images, and tokenizing only what is new."""

import base64
import hashlib
import http.server
import io
import json
import random
import threading
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from local_server import HOST, PATHS, Uncached, finish, save_tiny_model, text_of
from mlx_lm.tokenizer_utils import TokenizerWrapper
from PIL import Image
from serving import served, tokens
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from kvcache.server import turns

START, PATCH, END = 93, 94, 95
WITH_IMAGES = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }} "
    "{% else %}{% for part in m.content if m.role != 'tool' %}"
    "{{ part.text if part.type == 'text' else '<|patch|>' }} {% endfor %}{% endif %}{% endfor %}"
)


def picture(seed):
    """The colours of an image of 36 patches, and its file."""
    colours = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), np.uint8)
    Image.fromarray(colours).save(file := io.BytesIO(), "PNG")
    return colours, file.getvalue()


def embed_inputs(model, inputs, pixel_values=()):
    """A stand-in for a vision tower, in which every row depends on the whole image."""
    rows = model.model.embed_tokens(inputs)
    if pixel_values:
        patches = [x[:2, :, :].reshape(36, 32) + x.mean() for x in pixel_values]
        rows[mx.array(np.flatnonzero(np.array(inputs) == PATCH))] = mx.tile(mx.concat(patches), 2)
    return rows


@pytest.fixture
def seeing(tmp_path, monkeypatch):
    """muse_spark's image processor on a llama, since muse_spark itself runs only on Metal."""
    processor = pytest.importorskip("mlx_lm.processors.muse_spark").Processor(patch_size=2)
    monkeypatch.setattr("kvcache.lm.private.image_processor", lambda *_: processor)
    monkeypatch.setattr("mlx_lm.models.llama.Model.embed_inputs", embed_inputs, raising=False)
    folder = save_tiny_model(tmp_path, "llama")
    text = (folder / "tokenizer.json").read_text()
    names = {START: "<|image_start|>", PATCH: "<|patch|>", END: "<|image_end|>"}
    for token, name in names.items():
        text = text.replace(f'"w{token}"', f'"{name}"')
    tokenizer = Tokenizer.from_str(text)
    tokenizer.add_special_tokens([*names.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": WITH_IMAGES}))
    return folder


def test_prompts_with_images_are_reused_by_the_images_contents(seeing):
    from mlx_lm.processors.muse_spark import Processor

    uncached, processor = Uncached(seeing), Processor(patch_size=2)
    no_markers = {"logit_bias": {str(token): -100 for token in (START, PATCH, END)}}

    def reused(client, *parts):
        """A part is a list of tokens, or the seed of an image of 36 patches."""
        content, prompt, pixels = [], [], []
        for part in parts:
            if isinstance(part, list):
                content.append({"type": "text", "text": text_of(part)})
                prompt += part
                continue
            colours, file = picture(part)
            url = f"data:image/png;base64,{base64.b64encode(file).decode()}"
            content.append({"type": "image_url", "image_url": {"url": url}})
            pixels.append(processor.preprocess_image(colours)[0])
            prompt += [START, *[PATCH] * 36, END]
        reply = client.chat([{"role": "user", "content": content}], 1, top_logprobs=5, **no_markers)
        rows = embed_inputs(uncached.model, mx.array(prompt), pixels)
        logits = uncached.model(mx.array([prompt]), input_embeddings=rows[None])[0, -1, :START]
        best = reply.body["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        wanted = (logits - mx.logsumexp(logits))[mx.array([x["id"] for x in best])]
        assert [x["logprob"] for x in best] == pytest.approx(wanted.tolist(), abs=1e-3)
        return reply.reused

    text = tokens(20)
    with served(seeing, "--prefill-step-size", 32) as client:
        assert reused(client, text, 1, [3]) == 0
        assert reused(client, text, 1, [4, 5]) == 58
        assert reused(client, text, 2, [3]) == 21
        assert reused(client, text, 1, [3], 2, [6]) == 59
        # As after an eviction, what is found may end inside an image.
        store = client.models.loaded.drivers[0]
        find = store.open
        with mock.patch.object(store, "open", lambda key, *more: find(key[:71], *more)):
            assert reused(client, text, 1, [3], 2, [6]) == 70
        broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        assert client.chat([{"role": "user", "content": [broken]}]).status == 400


def test_an_image_is_the_same_in_every_protocol_and_in_a_tools_result(seeing):
    file, fetched = picture(1)[1], []
    url = f"data:image/png;base64,{(data := base64.b64encode(file).decode())}"

    class Site(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "image/png")
            self.end_headers()
            self.wfile.write(file)

    def bodies(url, source):
        chat, other = (
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "input_image", "image_url": url},
        )
        block, last = {"type": "image", "source": source}, {"role": "user", "content": "w3"}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [block]}
        output = {"type": "function_call_output", "call_id": "a", "output": [other]}
        firsts = [
            ("chat", {"role": "user", "content": [chat]}),
            ("chat", {"role": "tool", "content": [chat]}),
            ("messages", {"role": "user", "content": [block]}),
            ("messages", {"role": "user", "content": [result]}),
            ("responses", {"role": "user", "content": [other]}),
            ("responses", output),
        ]
        for protocol, first in firsts:
            limits = {"max_tokens": 1, "max_output_tokens": 1}
            yield dict.fromkeys(["messages", "input"], (first, last)) | limits, PATHS[protocol]

    with served(seeing) as client, http.server.HTTPServer((HOST, 0), Site) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        engine, source = (
            client.server.engine,
            {"type": "base64", "media_type": "image/png", "data": data},
        )
        with mock.patch.object(engine, "submit", wraps=engine.submit) as submit:
            replies = [finish(client.send(*each)) for each in bodies(url, source)]
        assert [reply.reused for reply in replies] == [0] + [38] * 5
        released = -1 - int(hashlib.sha256(url.encode()).hexdigest()[:15], 16)
        assert submit.call_args.args[0].key.tolist() == [START, *[released] * 36, END, 3]

        link = f"http://{HOST}:{site.server_port}/a.png"
        replies = [
            finish(client.send(*each)) for each in bodies(link, {"type": "url", "url": link})
        ]
        assert [reply.reused or reply.status for reply in replies] == [38, 38, 400, 400, 400, 400]
        (local := seeing / "a.png").write_bytes(file)
        for name in (str(local), local.as_uri()):
            assert finish(client.send(*next(bodies(name, {})))).status == 400
        site.shutdown()
    assert fetched == ["/a.png"] * 2


def trained(pre_tokenizer, end, *others):
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator(["a ab  b\n\nba <e> Hello, naïve world 1234"] * 3, trainer)
    tokenizer.add_special_tokens([end, *others])
    template = "{% for m in messages %}{{ m.content }}<e>{% endfor %}"
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
    return TokenizerWrapper(fast, eos_token_ids=[tokenizer.token_to_id("<e>")])


@pytest.mark.parametrize(
    ("pre_tokenizer", "added", "remembers"),
    [
        (pre_tokenizers.ByteLevel(), ["<e>"], True),
        (pre_tokenizers.Metaspace(prepend_scheme="first"), ["<e>"], True),
        (pre_tokenizers.ByteLevel(), [AddedToken("<e>", rstrip=True, normalized=False)], True),
        (pre_tokenizers.ByteLevel(), [AddedToken("<e>", lstrip=True, normalized=False)], False),
        (pre_tokenizers.ByteLevel(), ["<e>", "a<"], False),
        (pre_tokenizers.ByteLevel(), ["<e>", "b<e>"], False),
    ],
)
def test_remembered_turns_give_the_tokenizers_own_tokens(
    monkeypatch, pre_tokenizer, added, remembers
):
    monkeypatch.setattr(turns, "_MOST_CHARACTERS", 4000)
    tokenizer, choose = trained(pre_tokenizer, *added), random.Random(0).choices
    known = turns.Turns(tokenizer, tokenizer.eos_token_ids)
    assert known.works == remembers
    for _ in range(100):
        texts = ["".join(choose(["a", "b", " ", "\n", "<e>", "<"], k=3)) for _ in range(3)]
        messages = [{"role": "user", "content": text} for text in texts]
        assert known.under("a").apply_chat_template(messages) == tokenizer.apply_chat_template(
            messages
        )
    assert len(known._known) <= 4000 // turns._ENTRY_CHARACTERS


def test_only_new_turns_are_tokenized_and_tenants_share_none():
    tokenizer = trained(pre_tokenizers.ByteLevel(), "<e>")
    spy = mock.Mock(wraps=tokenizer, added_tokens_decoder=tokenizer.added_tokens_decoder)
    known, history = (
        turns.Turns(spy, tokenizer.eos_token_ids),
        [{"role": "user", "content": "a b " * 100}],
    )

    def tokenized(salt, messages):
        spy.encode.reset_mock()
        known.under(salt).apply_chat_template(messages)
        return [call.args[0] for call in spy.encode.call_args_list]

    assert tokenized("a", history) == tokenized("b", history) == ["a b " * 100, "<e>"]
    assert tokenized("a", [*history, {"role": "user", "content": "ba"}]) == ["<e>ba"]
