"""Keys, origins, the list of models, streams that wait, and the log."""

import contextlib
import http.client
import json
import re
import socket
import threading
from unittest import mock

import anthropic
import openai
import pytest
from chat_models import Speech
from local_server import HOST, PATHS, finish
from sdk_chats import PROTOCOLS, anthropic_sdk, openai_sdk
from serving import served, until

from kvcache.engine.settings import Settings
from kvcache.server import app, responder, serving
from kvcache.server.config import ServerConfig
from kvcache.server.exchange import Exchange

USER = [{"role": "user", "content": "Go."}]
KEEPALIVE = {"chat": b": keepalive", "messages": b"event: ping", "responses": b"in_progress\n"}


def headers_of(client, method, path, **headers):
    with contextlib.closing(http.client.HTTPConnection(HOST, client.port, timeout=60)) as link:
        link.request(method, path, headers={k.replace("_", "-"): v for k, v in headers.items()})
        return link.getresponse()


def test_a_key_guards_every_route_but_health_and_origins_are_those_given(saved, caplog):
    with served(saved(), "--api-key", "s3cret", "--allowed-origins", "http://a,http://b") as client:
        routes = [("POST", path) for path in app.REPLIES | app.COUNTS]
        for method, path in [*routes, ("GET", "/metrics"), ("GET", "/v1/models"), ("GET", "/x")]:
            assert headers_of(client, method, path).status == 401
            assert headers_of(client, method, path, Authorization="Bearer s3cre").status == 401
            assert headers_of(client, method, path, x_api_key="s3cret").status != 401
        assert client.get("/health")[0] == 200
        for sdk, connect in (openai, openai_sdk), (anthropic, anthropic_sdk):
            with pytest.raises(sdk.AuthenticationError):
                connect(client.port, "wrong").models.list()
        assert openai_sdk(client.port, "s3cret").models.list().data[0].id == str(saved())
        for origin, allowed in ("http://b", "http://b"), ("http://c", None):
            asked = {"Origin": origin, "Access_Control_Request_Method": "POST"}
            for method in ("OPTIONS", "GET"):
                found = headers_of(client, method, "/v1/models", **asked)
                assert found.getheader("Access-Control-Allow-Origin") == allowed
    assert "s3cre" not in caplog.text


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", "a", False), ("::1", None, False)],
)
def test_listening_beyond_loopback_without_a_key_gives_a_warning(caplog, address, key, warns):
    listener = mock.Mock(getsockname=lambda: (address, 1))
    with mock.patch.object(serving, "_listen", return_value=listener):
        serving.Server(Settings(), ServerConfig(host=address, api_key=key))
    assert ("--api-key" in caplog.text) == warns


def test_the_served_model_is_listed_with_no_hugging_face_cache(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcache.lm.private.model_folder", lambda name: saved())
    for module in ("constants", "utils._cache_manager"):
        monkeypatch.setattr(
            f"huggingface_hub.{module}.HF_HUB_CACHE", str(tmp_path / "no"), raising=False
        )
    with served("someone/tiny") as client:
        models = openai_sdk(client.port).models
        assert [model.id for model in models.list()] == ["someone/tiny"]
        assert models.retrieve("someone/tiny").id == models.retrieve("gpt-5").id == "someone/tiny"
        assert json.loads(client.get("/v1/models/someone/else")[1])["data"] == []
        assert client.ask([3], 1, model="someone/tiny").status == 200
        assert headers_of(client, "OPTIONS", "/v1/completions").status == 204


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(responder, "HEADERS_SECONDS", 0.01)
    monkeypatch.setattr(responder, "KEEPALIVE_SECONDS", 0.01)


@pytest.fixture
def slow_to_read(monkeypatch):
    """Each request's prompt is made only once the semaphore lets it."""
    turn, read = threading.Semaphore(0), Exchange._read
    monkeypatch.setattr(Exchange, "_read", lambda self: turn.acquire(timeout=30) and read(self))
    return turn


def read_past(response, sign, times):
    while times:
        line = response.readline()
        assert line, "the stream ended"
        times -= sign in line


@pytest.mark.parametrize("protocol", PATHS)
def test_a_stream_has_headers_and_bytes_whatever_it_waits_for(
    saying, hasty, slow_to_read, protocol
):
    client = saying("qwen", "Z</think><tool_call>\n<function=f>\n<parameter=a>\n" + "é" * 1400)
    with client.held():
        connection = client.start_chat(protocol, "Go.", 2800, stream=True, seed=0)
        read_past(response := connection.getresponse(), KEEPALIVE[protocol], 3)
        slow_to_read.release()
        until(lambda: client.heard)
        read_past(response, KEEPALIVE[protocol], 3)
    read_past(response, b'"Z"', 1)
    read_past(response, KEEPALIVE[protocol], 3)
    assert client.metrics()["requests running"] == 1
    connection.close()
    client.at_rest()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_sdk_takes_a_keepalive_first_and_an_error_can_follow_one(
    saying, hasty, slow_to_read, monkeypatch, protocol
):
    client, kind = saying("qwen", Speech("So.", "It is.", [])), app.REPLIES[PATHS[protocol]]
    keepalive, seen = kind.keepalive, set()

    def letting_go(translation, *progress):
        if translation not in seen:
            seen.add(translation)
            slow_to_read.release()
        return keepalive(translation, *progress)

    monkeypatch.setattr(kind, "keepalive", letting_go)
    chat = PROTOCOLS[protocol](client.port, "", [])
    chat.say("Go.")
    assert chat.ask(stream=True).speech == Speech("So.", "It is.", [])
    reply = finish(client.start_chat(protocol, "é " * 3000, 1, stream=True))
    assert reply.status == 200 and "exceeds the context window" in reply.error


def test_a_client_that_stops_sending_is_let_go(saying, monkeypatch):
    monkeypatch.setattr(responder, "SILENCE_SECONDS", 0.05)
    client = saying("qwen")
    before = client.metrics().get("replies_total dropped", 0)
    with socket.create_connection((HOST, client.port)) as link:
        link.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\n{")
        client.when({"replies_total dropped": before + 1})


def lines_about(caplog, name):
    return [line.partition(": ")[2] for line in caplog.messages if line.startswith(name)]


def test_each_request_ends_with_one_line(saying, caplog):
    client = saying("glm", Speech("So.", "", [("f", {})]))
    name = client.send_chat(USER, cache_salt="line")["id"]
    n_prompt, n_said = len(client.heard[0].request.tokens), len(client.heard[0].reply)
    (line,) = lines_about(caplog, name)
    assert re.fullmatch(
        rf"reused 0 of {n_prompt} tokens; nothing stored starts this way; computed {n_prompt}; "
        rf"first token after [\d.]+ s; {n_said} tokens at [\d.,]+ a second; ended by tool calls",
        line,
    )
    assert client.get("/v1/embeddings")[0] == 404
    assert "/v1/embeddings" in caplog.messages[-1] and "404" in caplog.messages[-1]


@pytest.mark.parametrize("family", ["qwen", "glm", "gpt_oss"])
def test_the_log_has_the_true_cause_of_a_miss(saying, caplog, family):
    client = saying(family, Speech("So.", "", [("f", {})]), Speech("Ah.", "Done."))

    def cause(messages):
        reply = client.send_chat(
            messages, max_tokens=99 if client.puppeteer.script else 1, cache_salt="why"
        )
        return lines_about(caplog, reply["id"])[0].split("; ")[1], reply["choices"][0]["message"]

    call, done = cause(USER)[1], {"role": "tool", "content": "Ok."}
    why, answer = cause([*USER, call | {"reasoning": None}, done])
    assert why.endswith("where the client sent a reply back without its reasoning")
    client.puppeteer.script.append(Speech("Ah.", "Done."))
    other = [{"role": "user", "content": "Stop."}]
    why, answer = cause(other)
    assert why == "nothing stored starts this way"
    why, _ = cause([*other, answer, *USER])
    assert why.endswith("where the chat template drops the reasoning of an earlier reply")
    why, _ = cause([{"role": "user", "content": "Stop it."}, answer, *USER])
    assert re.fullmatch(r"the prompt differs from the stored one at token \d+", why)


def test_an_unrelated_text_is_no_prompt_that_differs(saying, caplog):
    client = saying("glm")
    names = [
        finish(client.send({"prompt": text, "max_tokens": 1})).body["id"] for text in ("a b", "c d")
    ]
    assert "nothing stored starts this way" in lines_about(caplog, names[1])[0]
