"""What the server answers, and what it reuses."""

import re
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx_lm
import pytest
from local_server import finish, text_of
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from sdk_chats import openai_sdk
from serving import chat, passes, served, tokens

KINDS = {"dense": "llama", "sliding": "gemma3_text", "hybrid": "qwen3_5", "recurrent": "mamba"}


def stock_tokens(folder, prompt, n, seed=0, penalty=None, **sampling):
    model, tokenizer = mlx_lm.load(str(folder))
    mx.random.seed(seed)
    options = {
        "sampler": make_sampler(**sampling),
        "logits_processors": make_logits_processors(repetition_penalty=penalty),
    }
    return [r.token for r in mlx_lm.stream_generate(model, tokenizer, prompt, n, **options)]


@pytest.fixture(scope="module", params=["pooled", "contiguous"])
def sliding(request, saved):
    flags = ["--reserve", 32] if request.param == "contiguous" else []
    with served(saved("gemma3_text"), "--capacity", 200, *flags) as client:
        yield client, saved("gemma3_text")


def test_openais_client_gets_the_stock_replies_in_concurrent_streams(sliding):
    client, folder = openai_sdk(sliding[0].port), sliding[1]

    def streamed(prompt):
        chunks = chat(client, text_of(prompt), 12, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    prompts = [tokens(n, seed) for n, seed in ((3, 1), (40, 2), (17, 3), (25, 4), (25, 4))]
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = list(threads.map(streamed, prompts))
    assert replies == [text_of(stock_tokens(folder, [1, *p, 1], 12)) for p in prompts]


def test_reuse_is_reported_and_changes_no_reply(sliding, check):
    (client, folder), prompt = sliding, tokens(60, 11)
    asked = [(prompt, {}), (prompt, {}), (prompt, {"seed": 1}), ([*prompt, 95], {})]
    replies = [check(folder, p, client.ask(p, logprobs=True, **more)) for p, more in asked]
    assert [reply.reused for reply in replies] == [0, 59, 0, 60]


def test_a_salt_keeps_tenants_apart(sliding):
    client, prompt = sliding[0], tokens(50, 12)
    salts = ["a", "b", None, "a", "b"]
    assert [client.ask(prompt, cache_salt=s).reused for s in salts] == [0, 0, 0, 49, 49]
    both = client.together(*[(tokens(50, 13), 2, {"cache_salt": salt}) for salt in "aab"])
    assert [finish(each).reused for each in both] == [0, 49, 0]


def test_sampling_is_mlx_lms_whatever_else_runs(sliding):
    (client, folder), prompt = sliding, tokens(20, 14)
    hot = {"temperature": 1.5, "top_k": 40}
    asked = [hot | {"seed": 7}, hot, hot, {"repetition_penalty": 1.6}, {}, hot | {"seed": 8}]
    got = [finish(c).tokens for c in client.together(*[(prompt, 12, more) for more in asked])]
    assert got[0] == stock_tokens(folder, prompt, 12, 7, temp=1.5, top_k=40)
    assert got[5] == stock_tokens(folder, prompt, 12, 8, temp=1.5, top_k=40)
    assert got[3] == stock_tokens(folder, prompt, 12, penalty=1.6)
    assert got[4] == stock_tokens(folder, prompt, 12)
    assert len({*map(tuple, got)}) == 6


def test_stop_words_and_top_logprobs(sliding):
    client, prompt = sliding[0], tokens(20, 15)
    options = {"temperature": 2, "seed": 3}
    whole = client.ask(prompt, 12, **options).tokens
    stopped = client.ask(prompt, 12, stop=text_of(whole[5:6]), **options)
    assert stopped.tokens == whole[: whole.index(whole[5])]
    assert stopped.body["choices"][0]["finish_reason"] == "stop"
    best = client.ask(prompt, 3, top_logprobs=4)
    shown = best.body["choices"][0]["logprobs"]["content"]
    assert [(x["token"], len(x["top_logprobs"])) for x in shown] == [
        (f"w{token}", 4) for token in best.tokens
    ]


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"seed": 1}], ids=str)
def test_a_reply_ends_with_the_context_and_a_longer_prompt_is_refused(sliding, check, more):
    (client, folder), prompt = sliding, tokens(6, 16)
    healthy, cut = client.together((prompt, 30, {}), (tokens(190, 17), 100, more))
    assert check(folder, tokens(190, 17), finish(cut), 11).finish_reason == "length"
    reply = client.ask(tokens(200, 18), **more)
    assert reply.status == 400 and "capacity of 200" in reply.error
    assert reply.body["error"]["code"] == "context_length_exceeded"
    check(folder, prompt, finish(healthy), 30)
    check(folder, tokens(190, 17), client.ask(tokens(190, 17), 11, **more), 11)


@pytest.mark.parametrize("kind", KINDS)
def test_cold_requests_that_arrive_together_compute_their_common_start_once(saved, check, kind):
    folder, system = saved(KINDS[kind]), tokens(150)
    prompts = [system + tokens(5 + i, i) for i in range(4)]
    with served(folder, "--prefill-step-size", 64) as client:
        started = client.together(*[(p, 8, {"logprobs": True}) for p in prompts])
        replies = [check(folder, p, finish(c)) for p, c in zip(prompts, started, strict=True)]
        assert [reply.reused for reply in replies] == [0, 150, 150, 150]
        assert client.at_rest()["prefilled_tokens_total"] == 150 + 5 + 6 + 7 + 8


@pytest.mark.parametrize(("name", "widest"), [("llama", 3), ("afm7", 1), ("gpt_bigcode", 1)])
def test_requests_are_batched_unless_the_model_gets_unequal_rows_wrong(saved, check, name, widest):
    folder, prompts = saved(name), [tokens(n, n) for n in (5, 21, 12)]
    with served(folder) as client:
        with passes(client) as shapes:
            started = client.together(*[(p, 4, {"logprobs": True}) for p in prompts])
            for prompt, connection in zip(prompts, started, strict=True):
                check(folder, prompt, finish(connection), 4)
        assert max(n_rows for n_rows, _ in shapes) == widest


def test_a_request_reuses_the_prompt_of_one_that_is_still_decoding(saved, check):
    folder, prompt = saved(), tokens(80)
    with served(folder) as client:
        endless = client.together(*[(p, 90_000, {"stream": True}) for p in (prompt, [3, 4])])
        responses = [connection.getresponse() for connection in endless]
        assert responses[0].readline()
        assert check(folder, [*prompt[:70], 95, 3], client.ask([*prompt[:70], 95, 3])).reused == 70


@pytest.mark.parametrize("more", [{}, {"seed": 5}], ids=["batched", "seeded"])
@pytest.mark.parametrize("flags", [[], ["--kv-bits", 8]], ids=["plain", "8 bits"])
def test_a_hybrid_keeps_the_bounds_on_what_is_recomputed(saved, check, more, flags):
    folder = saved("qwen3_5")
    grid = 32 if more else 0  # With a seed, up to a chunk more is computed.
    with served(folder, *flags, "--prefill-step-size", grid or 2048) as client:

        def recomputed(prompt, n_unchanged):
            reply = client.ask(prompt, **more)
            if not flags:
                check(folder, prompt, reply)
            return n_unchanged - reply.reused - grid

        first = tokens(600)
        turn = first + client.ask(first, **more).tokens
        assert recomputed(turn + tokens(10, 1), len(turn)) <= 16
        assert recomputed(first, 600) <= 16
        assert recomputed([*first[:500], 93, 3], 500) <= 100 + 256
        assert recomputed([*first[:500], 94, 3], 500) <= 16


def test_six_agents_take_turns_on_a_hybrid(saved, check):
    folder, histories = saved("lfm2"), [tokens(40, agent) for agent in range(6)]
    with served(folder, "--max-bytes", "8MB", "--prefill-step-size", 16) as client:
        for turn in range(3):
            for agent, history in enumerate(histories):
                reply = check(
                    folder, history, client.ask(history, **({"seed": 1} if agent else {}))
                )
                stored = (len(history) - 12) // 16 * 16 if agent else len(history) - 4
                assert reply.reused == (stored if turn else 0)
                history += reply.tokens + tokens(3, turn)


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_5", "gemma4_text"])
def test_a_draft_changes_no_reply(saved, check, name):
    """The first draft is always right. The other is mostly wrong, and has a context of 24."""
    folder, prompt = saved(name), tokens(30)
    short = str(saved("lfm2", 1, max_position_embeddings=24))
    hot = {"temperature": 1, "seed": 4, "repetition_penalty": 1.3}
    with served(folder, "--draft-model", folder, "--max-bytes", "4MB") as client:
        with passes(client) as shapes:
            check(folder, prompt, client.ask(prompt, 17, logprobs=True), 17)
        n_prefills = shapes.index((1, 1)) + 1
        assert sum(n for _, n in shapes[:n_prefills]) == 30 and len(shapes) - n_prefills <= 5
        sampled = stock_tokens(folder, prompt, 12, 4, penalty=1.3, temp=1)
        for more in ({}, {"draft_model": short, "num_draft_tokens": 40}):
            assert client.ask(prompt, 12, **hot, **more).tokens == sampled
            assert check(folder, prompt, client.ask(prompt, logprobs=True, **more)).reused >= 14


def test_the_log_and_the_metrics_say_what_was_reused_and_why_no_more(saved, caplog):
    with served(saved(), "--max-bytes", 400 * 1024) as client:
        first = tokens(200)
        edited = [*first[:120], 95, *first[121:]]
        for prompt in (first, first, first + [94] * 20, edited, tokens(330, 1), first):
            client.ask(prompt, 1)
        now = client.at_rest()
    ends = [m.partition(": ")[2] for m in caplog.messages if m.startswith("cmpl-")]
    lines = [line.partition("; computed")[0] for line in ends]
    assert re.fullmatch(
        r".*; computed 20; first token after [\d.]+ s; 1 tokens; ended by length", ends[2]
    )
    assert lines[:4] == [
        "reused 0 of 200 tokens; nothing stored starts this way",
        "reused 199 of 200 tokens; the last one is always computed",
        "reused 200 of 220 tokens; the rest is new",
        "reused 120 of 200 tokens; the prompt differs from the stored one at token 120",
    ]
    assert len(lines) == 6 and lines[5].endswith("more was stored, and has been evicted")
    assert now["reused_tokens_total memory"] == sum(int(line.split()[1]) for line in lines)
    assert (
        now["prompt_tokens_total"]
        == now["reused_tokens_total memory"] + now["prefilled_tokens_total"]
    )
    assert now["time_to_first_token_seconds_count"] == 6 and now["evictions_total"] > 0
    assert now["bytes live"] == 0 < now["bytes cached"] <= now["budget_bytes"] == 400 * 1024


def test_the_log_says_when_a_checkpoint_is_missing(saved, caplog):
    with served(saved("lfm2")) as client:
        client.ask(tokens(100), 1)
        client.ask([*tokens(100)[:50], 95], 1)
    assert "0 of 51 tokens; 50 match a stored prompt, which has no checkpoint" in caplog.text
