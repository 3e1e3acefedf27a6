"""Whatever one request does, the others get their answers."""

import json
import reprlib
import socket
import struct
from unittest import mock

import pytest
from local_server import HOST, finish, text_of
from serving import served, tokens, until

from kvcache.server import app, bodies

ENDLESS = 90_000
USER = [{"role": "user", "content": "w3"}]


@pytest.fixture(scope="module")
def client(saved):
    with served(saved(), "--max-bytes", "4MB", "--capacity", 2000) as started:
        yield started


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": ["w3", 4]}, "`prompt[1]`"),
        ({"prompt": [3, -4]}, "`prompt"),
        ({"prompt": [3, 96]}, "token 96"),
        ({"prompt": []}, "prompt"),
        ({"prompt": None}, "`prompt`"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": "w3 <end>"}, "token 96"),
        ({"prompt": "w3 \ud800"}, "prompt cannot be read"),
        ({"prompt": "w3 " * 30_000}, "characters"),
        ({"messages": USER, "tools": [{"description": "w3 " * 30_000}]}, "characters"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"repetition_context_size": 2**40}, "repetition_context_size"),
        ({"logit_bias": {"96": 1}}, "logit_bias"),
        ({"logit_bias": {"3": float("nan")}}, "logit_bias"),
        ({"logit_bias": {"3": None}}, "logit_bias"),
        ({"logit_bias": {"3": 1e39}}, "logit_bias"),
        ({"top_logprobs": True}, "top_logprobs"),
        ({"top_k": True, "temperature": 1}, "top_k"),
        ({"messages": [{"role": "user", "content": ["w1"]}]}, "`messages[0].content[0]`"),
        ({"messages": [{**USER[0], "tool_calls": [{"function": {"arguments": "{"}}]}]}, "`argum"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [3]}, "stop"),
        ({"stop": 3}, "stop"),
        ({"cache_salt": ["a"]}, "cache_salt"),
        ({"draft_model": 3}, "draft_model"),
        ({"stream": True, "stream_options": 3}, "stream_options"),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.9}, "xtc_threshold"),
        ({"messages": []}, "messages"),
        ({"messages": "w3"}, "messages"),
        ({"messages": [{"content": "w3"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "text"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "image": "a"}]}]},
            "only text",
        ),
        ({"messages": USER * 4097}, "4,097 messages"),
        ({"messages": [{}] * 1_000_000}, "objects and arrays"),
        ({"unused": json.loads("[" * 64 + "]" * 64)}, "65 levels"),
        (b'{"prompt": "w3", "unused": [' + b"[]," * 7_000_000 + b"[]]}", "The limit is"),
        (b'{"prompt": "w3", "unused": [' + b'"",' * 600_000 + b'""]}', "strings"),
        (b"[]", "object"),
        ({"echo": True, "logprobs": 0}, "`echo`"),
        ({"suffix": "w4"}, "`suffix`"),
        ({"best_of": 2}, "`best_of`"),
        ({"prompt": ["w3"] * 65, "n": 2}, "130 choices"),
        ({"messages": USER, "chat_template_kwargs": {"truncation": True}}, "chat_template_kwargs"),
        (b"\xff\xfe{", "utf-8"),
        (b"[" * 100_000, "nesting"),
        (b"{", "JSON"),
    ],
    ids=lambda value: reprlib.repr(value)[:40],
)
def test_a_bad_body_gets_a_400_that_names_the_cause(client, saved, check, body, cause):
    if isinstance(body, bytes):
        reply = finish(client.send(body))
    else:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        reply = finish(client.send({"prompt": "w3"} | body, path))
    assert reply.status == 400 and cause in reply.error
    check(saved(), tokens(3), client.ask(tokens(3), 2), 2)


@pytest.mark.parametrize(
    "more",
    [
        {"top_k": 5000, "temperature": 1},
        {"stream": True, "stream_options": {}},
        {"temperature": 1e-300},
        {"stop": [""]},
        {"logit_bias": {"3": -float("inf")}},
        {"num_draft_tokens": 2**70},
        {"unused": '\\"[' * 100 + "\\", "too": "{" * 100},
    ],
    ids=lambda more: str(more)[:40],
)
def test_an_odd_body_is_answered_beside_another(client, saved, check, more):
    odd, plain = client.together((tokens(5), 4, more), (tokens(6), 8, {}))
    assert len(finish(odd).tokens) == 4
    check(saved(), tokens(6), finish(plain))


def test_null_means_the_default(client, saved, check):
    names = "temperature top_p stream logprobs top_logprobs presence_penalty frequency_penalty"
    check(saved(), tokens(5), client.ask(tokens(5), 4, **dict.fromkeys(names.split())), 4)
    assert client.ask(tokens(5), None, stop="w7", logit_bias={"7": 100}).status == 200


def test_an_unknown_model_is_a_404_and_unloads_nothing(client, saved, tmp_path):
    loads = client.metrics()["model_loads_total"]
    for names in ({"model": str(tmp_path)}, {"model": "/\0"}, {"draft_model": str(tmp_path)}):
        reply = client.ask([3], **names)
        assert reply.status == 404 and "cannot be found" in reply.body["error"]
    for name in ("config.json", "adapter_config.json"):  # As after a download that was stopped.
        (tmp_path / name).write_text("{}")
    assert "has no *.safetensors" in client.ask([3], model=str(tmp_path)).body["error"]
    reply = client.ask([3], model=str(saved()), adapters=str(tmp_path))
    assert reply.status == 404 and "The adapter" in reply.body["error"]
    assert client.ask([3], model=f"{saved()}/.").status == 200
    assert client.metrics()["model_loads_total"] == loads


def test_a_model_that_cannot_be_loaded_costs_the_others_no_reuse(client, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").touch()
    client.ask(tokens(40, 5))
    assert "cannot be loaded" in client.ask([3], model=str(tmp_path)).error
    assert client.ask(tokens(40, 5)).reused == 39


def test_the_limit_on_a_body(client):
    reply = finish(client.send(bytes(bodies.MOST_BYTES + 1)))
    assert reply.status == 413 and "67,108,864" in reply.error


def test_the_limit_on_the_queue(client):
    with mock.patch.object(app, "MOST_REQUESTS", 2), client.held():
        size = client.inbox.qsize()
        admitted = [client.start([3]), client.start([4])]
        until(lambda: client.inbox.qsize() >= size + 2)
        refused = client.ask([5])
    assert refused.status == 429 and "2 requests, its limit" in refused.error
    assert [finish(connection).status for connection in admitted] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_gives_its_pages_back(client, saved, check, stream):
    before = client.at_rest()
    leaving, staying = client.together((tokens(50), 1900, {"stream": stream}), (tokens(9), 30, {}))
    client.when({"prompt_tokens_total": before["prompt_tokens_total"] + 59})
    leaving.close()
    check(saved(), tokens(9), finish(staying), 30)
    now = client.at_rest()
    assert now["replies_total dropped"] == before.get("replies_total dropped", 0) + 1
    assert now["bytes live"] == 0 and now["bytes cached"] - before["bytes cached"] < 1000 * 1024


def test_a_client_that_resets_before_the_headers_of_a_reply_that_would_overflow(saved, check):
    body = json.dumps({"prompt": text_of(tokens(50)), "max_tokens": ENDLESS, "stream": True})
    with served(saved(), "--capacity", 60) as client:
        with client.held():
            link = socket.create_connection((HOST, client.port))
            head = (
                f"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            link.sendall((head + body).encode())
            until(lambda: client.inbox.qsize() >= 1)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            link.close()
        client.when({"replies_total dropped": 1})
        check(saved(), tokens(9), client.ask(tokens(9)))
        assert client.at_rest()["bytes live"] == 0 and client.get("/health")[0] == 200


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_a_step_that_fails_half_way_ends_only_the_request_that_caused_it(saved, check, name):
    with served(saved(name)) as client:
        last = client.models.loaded.drivers[0].model.layers[-1]
        embed = client.models.loaded.drivers[0].model.model.embed_tokens
        call, seen = type(last).__call__, []

        def failing(layer, x, *args, **kwargs):
            if layer is last and seen.pop():
                raise RuntimeError("a planted fault")
            if layer is not last and len(seen) == 0:
                seen.append((x == embed.weight[95]).all(axis=-1).any().item())
            return call(layer, x, *args, **kwargs)

        with mock.patch.object(type(last), "__call__", failing):
            never = {"logit_bias": {"95": -100}}
            good, bad = client.together(
                (tokens(20), 12, never), (tokens(30, 1), 12, {"logit_bias": {"95": 100}})
            )
            good, bad = finish(good), finish(bad)
        assert bad.status == 500 and "a planted fault" in bad.error
        assert good.tokens == client.ask(tokens(20), 12, cache_salt="fresh", **never).tokens
        assert len(good.tokens) == 12 and client.at_rest()["bytes live"] == 0
