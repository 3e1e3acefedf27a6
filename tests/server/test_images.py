"""Vision checkpoints over HTTP. Every reply is compared with mlx-vlm's own processor and model."""

import base64
import functools
import json
from unittest import mock

import mlx.core as mx
import pytest
import vlm_checkpoints
from check_images import TEXT, Asker, check_reuse
from local_server import PATHS, Uncached, finish, pause
from serving import passes, served, until
from vlm_checkpoints import Stock, content, picture, url_of

from kvcache.lm.text import TextSource, load_text

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


def undrafted(folder, *flags, **options):
    return served(folder, "--no-drafts", *flags, **options)


@pytest.fixture(autouse=True)
def on_ops(monkeypatch):
    monkeypatch.setenv("KVCACHE_TARGET", "ops")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: vlm_checkpoints.save(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "smolvlm"])
def test_a_reused_image_is_not_decoded_and_another_keeps_the_text(saved, name, tmp_path):
    check_reuse(saved(name), tmp_path)


def test_rows_with_and_without_images_decode_together_and_through_pauses(saved, kernels):
    folder = saved("qwen3_vl")
    prompts = [(TEXT[:5], picture(1, (24, 16)), TEXT[:3]), (TEXT[9:30],), (picture(2), TEXT[:9])]
    with served(folder, "--max-bytes", "80KiB") as client, passes(client) as shapes:
        assert not client.models.loaded.drivers[0].why_uncaptured()
        asker = Asker(client, Stock(folder))
        with client.held():
            links = []
            for parts in prompts:  # In this order, since who pauses depends on it.
                size = client.inbox.qsize() + 1
                links.append(asker.start(*parts, n_tokens=40))
                until(lambda size=size: client.inbox.qsize() >= size)
        for parts, link in zip(prompts, links, strict=True):
            asker.checked(parts, link)
        assert max(rows for rows, _ in shapes) > 1 and client.metrics()["pauses_total"]


def test_a_turn_is_computed_ahead_past_an_image(tmp_path):
    """Its template starts otherwise once there is a second message."""
    folder = vlm_checkpoints.save(tmp_path, "qwen3_vl")
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_text())
    settings["chat_template"] = "{{ 'w9 ' * (messages | length == 1) }}" + settings["chat_template"]
    file.write_text(json.dumps(settings))
    parts = TEXT[:5], picture(1), TEXT[:20]
    with undrafted(folder, ahead=True) as client:
        asker = Asker(client, Stock(folder))
        said = asker.checked(parts, asker.start(*parts)).tokens
        pause(client.server)
        turns = zip(("user", "assistant", "user"), (parts, [said], [[5]]), strict=True)
        reply = client.chat([{"role": role, "content": content(*own)} for role, own in turns], 1)
    assert reply.body["usage"]["prompt_tokens"] - reply.reused <= 4


def test_a_template_that_takes_only_parts_is_given_text_as_one(tmp_path):
    folder = vlm_checkpoints.save(tmp_path, "smolvlm")
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = load_text(TextSource(str(folder))).tokenizer
    assert tokenizer.apply_chat_template([{"role": "user", "content": "w4 w5"}]) == [4, 5]


def test_no_chunk_or_hit_ends_in_an_image_whose_tokens_see_each_other(saved):
    folder, parts = saved("gemma3"), (TEXT[:20], picture(1), TEXT[:3], picture(2), TEXT[:20])
    with undrafted(folder, "--prefill-step-size", 8) as client:
        asker = Asker(client, Stock(folder))
        assert asker.ask(TEXT[:29], seed=1) == (0, 0)
        assert asker.ask(*parts, seed=1) == (16, 2)
        assert asker.ask(*parts, seed=1) == (64, 0)
        assert asker.ask(*parts) == (0, 2)
        store = client.models.loaded.drivers[0]  # As after an eviction, it finds only a part.
        find = store.open
        with mock.patch.object(store, "open", lambda key, *more: find(key[:42], *more)):
            assert asker.ask(*parts) == (36, 1)


def test_text_beside_such_an_image_sees_its_recent_tokens_after_a_hit_or_not(saved):
    parts = TEXT[:5], picture(1), TEXT[:9]
    with undrafted(saved("gemma3"), "--key-bits", 4, "--value-bits", 4, "--recent", 32) as client:
        asker = Asker(client, None)
        fresh = finish(asker.start(*parts, n_tokens=1, cache_salt="other"))
        finish(asker.start(*parts[:2], TEXT[20:22], n_tokens=1))
        hit = finish(asker.start(*parts, n_tokens=1))
    assert hit.reused > 15 and hit.logprobs == pytest.approx(fresh.logprobs, abs=1e-4)


def test_every_protocol_finds_the_same_image_and_bad_ones_are_refused(saved):
    url, words = url_of(picture(1)), " ".join(f"w{token}" for token in TEXT[:20])
    source = {"type": "base64", "media_type": "image/webp", "data": url.partition(",")[2]}
    image, call = {"type": "image", "source": source}, {"name": "look", "id": "a", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    asked = {"role": "user", "content": words}
    shown = [{"type": "input_image", "image_url": url}]
    bodies = {
        "chat": [asked, {"role": "assistant"}, {"role": "user", "content": content(url)}],
        "messages": [
            asked,
            {"role": "assistant", "content": [{"type": "tool_use", **call}]},
            {"role": "user", "content": [result]},
        ],
        "responses": [
            asked,
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": shown},
        ],
    }
    jpeg = base64.b64decode(url_of(picture(1, (32, 32)), "JPEG").partition(",")[2])
    bad = {
        f"data:image/jpeg;base64,{base64.b64encode(jpeg[:-300]).decode()}": "Image 1 is damaged",
        "data:image/png;base64,AAAA": "must be one of PNG",
        url_of(picture(1, (48, 48))): "Up to image 1 it has 144 tokens",
        url_of(picture(1, (600, 2))): "Image 1 has 600 x 2 pixels",
        "screenshot.png": "must be a data URL",
    }
    with undrafted(saved("qwen3_vl"), "--capacity", 100) as client:
        reused = []
        for protocol, history in bodies.items():
            body = {"messages": history, "max_tokens": 1}
            body = {"input": history, "max_output_tokens": 1} if protocol == "responses" else body
            reused.append(finish(client.send(body, PATHS[protocol])).reused)
        assert reused == [0, 31, 31]
        own_url = {f"http://127.0.0.1:{client.port}/health": "must be a data URL"}
        for given, cause in (bad | own_url).items():
            reply = client.chat([{"role": "user", "content": content(given, [5])}])
            assert reply.status == 400 and cause in reply.error
        named = [{"type": "text", "text": "w5 <|image_pad|> w6"}, *content(url)]
        assert client.chat([{"role": "user", "content": named}], 1).status == 200


def test_text_is_served_and_stored_as_without_a_tower_that_cannot_be_used(saved, tmp_path):
    folder, flags = (
        vlm_checkpoints.save(tmp_path / "model", "gemma3"),
        ("--disk", tmp_path / "disk"),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvcache.lm.hosts.installed", lambda: ["mlx_lm"])
        with undrafted(folder, *flags) as client:
            assert not client.ask(TEXT).reused
            assert (
                '"vlm" extra'
                in client.chat([{"role": "user", "content": content(picture(1))}]).error
            )
    with undrafted(folder, *flags) as client:
        assert (reply := client.ask(TEXT)).reused == len(TEXT) - 1
        assert not Uncached(folder).fault(TEXT, reply)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["rope_global_base_freq"] = 10.0  # mlx-lm ignores it.
    (folder / "config.json").write_text(json.dumps(config))
    with undrafted(folder) as client:
        assert client.ask(TEXT).status == 200
        reply = client.chat([{"role": "user", "content": content(picture(1))}])
        assert reply.status == 400 and "its keys or values differ" in reply.error


def test_another_tower_finds_the_text_but_not_the_image(tmp_path):
    folder, flags = vlm_checkpoints.save(tmp_path / "model", "qwen3_vl"), ("--disk", tmp_path / "d")
    parts = TEXT[:30], picture(1), TEXT[:20]
    with undrafted(folder, *flags) as client:
        Asker(client, Stock(folder)).ask(*parts)
    weights = mx.load(file := str(folder / "model.safetensors"))
    weights["vision_tower.pos_embed.weight"] *= 2
    mx.eval(weights)
    mx.save_safetensors(file, weights, {"format": "mlx"})
    with undrafted(folder, *flags) as client:
        assert Asker(client, Stock(folder)).ask(*parts) == (32, 1)
