"""The next turn, computed while the user reads."""

import socket
import threading
import time
from unittest import mock

import pytest
from chat_models import Puppeteer, Speech
from local_server import HOST, finish, pause
from sdk_chats import PROTOCOLS
from serving import served, until

from kvcache.server import lookahead
from kvcache.server.habits import n_common
from kvcache.server.translator import Translator

TOOLS = [{"name": "put", "description": "", "parameters": {"type": "object", "properties": {}}}]
CALL = Speech("So, a file.", "", [("put", {"text": "Twenty tokens and more, surely."})])
DONE = Speech("It was written.", "Here is an answer of some length.")
USER = [{"role": "user", "content": "Go."}]

pytestmark = pytest.mark.usefixtures("servers")


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(lookahead, "_QUIET_SECONDS", 0)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
@pytest.mark.parametrize("family", ["qwen", "gpt_oss"], ids=["drops reasoning", "rewrites calls"])
def test_after_a_pause_a_turn_computes_its_new_tokens_and_16_more(chatty, family, architecture):
    hybrid = {"architecture": architecture, "num_hidden_layers": 2, "block_dim": 32}
    folder = chatty(family, **hybrid if architecture == "lfm2" else {})
    with served(folder, ahead=True) as client:
        puppeteer = Puppeteer(client.server.engine, folder, family)
        for protocol, kind in PROTOCOLS.items():
            puppeteer.script, puppeteer.heard = [CALL, DONE, DONE, Speech()], (heard := [])
            chat, n_saved = kind(client.port, "Be brief.", TOOLS, cache_salt=protocol), []
            chat.say("Go.")
            answer = chat.ask(stream=True)
            for text in ("N1", "N2", "\n\nN3"):
                pause(client.server)
                chat.report(*answer.call_ids, text) if answer.call_ids else chat.say(text)
                answer, (before, (request, prompt, _)) = chat.ask(stream=True), heard[-2:]
                n_new = len(puppeteer.tokenizer.encode(prompt[prompt.rindex(text.strip()) :]).ids)
                assert answer.n_prompt - answer.n_cached <= n_new + 16
                stored = [*before.request.tokens, *before.reply]
                n_saved.append(answer.n_cached - n_common(stored, request.tokens))
            assert min(n_saved if family == "gpt_oss" else n_saved[1:]) > 16


@pytest.fixture
def guesses(saying, monkeypatch):
    """The tokens of each guess that Qwen's server makes. Its engine computes none."""
    engine, made = saying("qwen").server.engine, []
    monkeypatch.setattr(engine, "computes_ahead", True)
    monkeypatch.setattr(engine, "compute_ahead", lambda guess, after: made.append(guess.tokens))
    return made


def going_on(reply):
    message = reply["choices"][0]["message"]
    return [message, {"role": "tool", "content": "Ok."} if "tool_calls" in message else USER[0]]


def test_nothing_is_rendered_beside_a_request_and_only_a_conversations_latest_after(
    saying, guesses
):
    client, history = saying("qwen", CALL, CALL, DONE, DONE), list(USER)
    slow = socket.create_connection((HOST, client.port))
    slow.sendall(b"POST /v1/messages HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\n{")
    until(lambda: not client.server.lookahead.rested)
    for _ in range(3):
        history += going_on(client.send_chat(history))
    client.send_chat(USER, cache_salt="another")
    time.sleep(0.05)
    assert not guesses
    slow.close()
    pause(client.server)
    first, _ = guesses
    client.send_chat(history, max_tokens=1)
    pause(client.server)
    assert first == client.heard[-1].request.tokens[: len(first)]
    assert len(first) > len(client.heard[-1].request.tokens) - 24


def test_neither_a_replys_end_nor_the_next_request_waits_for_the_rendering(saying, guesses):
    client, entered, go = saying("qwen", DONE, DONE), threading.Event(), threading.Event()
    next_start = Translator.next_start

    def slowly(*arguments):
        entered.set()
        assert go.wait(30)
        return next_start(*arguments)

    with mock.patch.object(Translator, "next_start", slowly):
        client.send_chat(USER)
        assert entered.wait(30)
        client.send_chat([{"role": "user", "content": "Else."}])
        go.set()
        pause(client.server)
    assert len(guesses) == 2


@pytest.mark.parametrize("echoes", [True, False])
def test_a_guess_has_reasoning_only_for_a_client_that_sends_it_back(saying, guesses, echoes):
    client, history = saying("qwen", CALL, CALL), list(USER)
    for _ in range(2):
        message, result = going_on(client.send_chat(history))
        history += [message if echoes else message | {"reasoning": None}, result]
    pause(client.server)
    guess = guesses[-1]
    client.send_chat(history, max_tokens=1)
    pause(client.server)
    assert guess == client.heard[-1].request.tokens[: len(guess)]
    assert client.puppeteer.tokenizer.decode(guess).count(CALL.reasoning) == 2 * echoes


def test_nothing_is_guessed_of_a_text_of_several_choices_or_with_the_flag(
    saying, guesses, monkeypatch
):
    client = saying("qwen")
    assert finish(client.send({"prompt": "Go.", "max_tokens": 1})).status == 200
    client.send_chat(USER, max_tokens=1, n=2)
    pause(client.server)
    monkeypatch.setattr(client.server.engine, "computes_ahead", False)
    client.send_chat(USER, max_tokens=1)
    pause(client.server)
    assert not guesses
