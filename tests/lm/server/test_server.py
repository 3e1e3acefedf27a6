"""`python -m kvcache serve`, over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import mlx_lm
import pytest

openai = pytest.importorskip("openai")
from serving import chat, save_tiny_model, server  # noqa: E402


def words(n, step=7):
    return " ".join(f"w{(step * i + 2) % 90}" for i in range(n))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def stock_reply(folder, text, max_tokens=8):
    model, tokenizer = mlx_lm.load(str(folder))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}])
    return mlx_lm.generate(model, tokenizer, prompt, max_tokens=max_tokens).split()


def reply(response):
    return response.choices[0].message.content.split()


def reused(response):
    return response.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module", params=[[], ["--max-bytes", "2MB"]], ids=["contiguous", "pooled"])
def client(request, folder):
    with server(folder, "--capacity", "400", *request.param) as started:
        yield started


def test_streaming_and_concurrent_chats_give_the_stock_replies(client, folder):
    def streamed(text):
        chunks = chat(client, text, 12, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks).split()

    texts = [words(n, step) for n, step in ((3, 1), (40, 2), (17, 3), (25, 4), (25, 4))]
    with ThreadPoolExecutor(len(texts)) as threads:
        assert list(threads.map(streamed, texts)) == [stock_reply(folder, t, 12) for t in texts]


def test_reuse_is_reported_and_changes_no_reply(client, folder):
    text = words(60, 11)
    responses = [chat(client, text), chat(client, text), chat(client, text, seed=1)]
    assert reused(responses[0]) <= 2 and [reused(r) for r in responses[1:]] == [61, 61]
    assert [reply(r) for r in responses] == [stock_reply(folder, text)] * 3
    edited = chat(client, f"{text} w5")
    assert reused(edited) == 61 and reply(edited) == stock_reply(folder, f"{text} w5")


def test_a_dropped_connection_harms_nobody(client, folder):
    stream = chat(client, words(5), 300, stream=True)
    next(iter(stream))
    stream.close()
    assert reply(chat(client, words(9))) == stock_reply(folder, words(9))


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_fails_one_request_while_the_rest_go_on(client, folder, stream):
    def overflowing(n_words, **options):
        with pytest.raises(openai.APIError, match="capacity of 400"):
            list(chat(client, words(n_words), 100, stream=stream, **options))

    with ThreadPoolExecutor(3) as threads:
        healthy = threads.submit(chat, client, words(6, 13), 150)
        for failing in [threads.submit(overflowing, n) for n in (390, 500)]:
            failing.result()
        assert reply(healthy.result()) == stock_reply(folder, words(6, 13), 150)
    with pytest.raises(openai.APIError, match="400"):
        list(chat(client, words(390), 100, stream=stream, seed=1))
    assert len(reply(chat(client, words(4)))) == 8


@pytest.mark.parametrize("name", ["gemma3_text", "lfm2"])
def test_requests_wait_for_room_unless_they_can_never_fit(tmp_path, name):
    model = save_tiny_model(tmp_path, name)
    # Room for one of these requests at a time.
    size = {"gemma3_text": "200KB", "lfm2": "80KB"}[name]
    with server(model, "--max-bytes", size) as client, ThreadPoolExecutor(4) as threads:
        texts = [words(80, step) for step in (1, 2, 3, 4)]
        replies = threads.map(lambda text: reply(chat(client, text, 30)), texts)
        with pytest.raises(openai.BadRequestError, match=r"can never fit.*lower max_tokens"):
            chat(client, words(3), 5000)
        assert list(replies) == [stock_reply(model, text, 30) for text in texts]


def test_kv_bits_keeps_batching(folder):
    with server(folder, "--kv-bits", "8") as client:
        long = chat(client, words(5), 50_000, stream=True)
        next(iter(long))
        # Served one at a time, this would wait for all of those tokens.
        assert len(reply(chat(client, words(20), timeout=60))) == 8
        long.close()


def test_a_draft_model(folder, tmp_path):
    draft = save_tiny_model(tmp_path, seed=1)
    with server(folder, "--draft-model", str(draft)) as client:
        for _ in range(2):
            response = chat(client, words(30), 10)
            assert reply(response) == stock_reply(folder, words(30), 10)
        assert reused(response) > 0
