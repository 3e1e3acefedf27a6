"""Who waits, who passes and who pauses, and switching models within one budget."""

import json
from collections import defaultdict

import mlx.core as mx
import pytest
from local_server import finish, save_tiny_model
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load
from serving import served, tokens, until

from kvcache import Step

TOKEN = 1024  # bytes, in the tiny llama
ENDLESS = 90_000


def test_max_tokens_is_only_a_limit(saved, check):
    prompt = tokens(336)
    with served(saved(), "--max-bytes", 7808 * TOKEN) as client:
        first = check(saved(), prompt, client.ask(prompt)).tokens[0]
        reply = client.ask(prompt, 32_000, stop=f"w{first}")
        assert (reply.status, reply.body["choices"][0]["finish_reason"]) == (200, "stop")


def test_a_large_max_tokens_evicts_nothing_of_a_hybrids(saved):
    with served(saved("lfm2"), "--max-bytes", "600KB") as client:
        turn = tokens(100) + client.ask(tokens(100)).tokens
        reply = client.ask(tokens(5, 1), 32_000, logit_bias={"7": 100}, stop="w7")
        assert reply.body["usage"]["completion_tokens"] == 1
        assert client.ask([*turn, 3]).reused == 107
        assert client.at_rest()["evictions_total"] == 0


def test_a_short_request_passes_one_that_waits_but_cannot_keep_it_out(saved, check):
    folder, large = saved(), tokens(750, 1)
    with served(folder, "--max-bytes", 1000 * TOKEN) as client:
        first, waiting, passing, short = client.together(
            (tokens(260), ENDLESS, {}),
            (large, 2, {}),
            (tokens(260, 2), ENDLESS, {}),
            (tokens(12, 3), 4, {}),
        )
        check(folder, tokens(12, 3), finish(short), 4)
        client.when({"requests waiting": 1, "requests running": 2, "pauses_total": 0})
        first.close()
        check(folder, large, finish(waiting), 2)
        client.when({"requests running": 1, "pauses_total": 1})
        passing.close()


@pytest.mark.parametrize(
    ("name", "size", "drafted"),
    [
        ("llama", 160, False),
        ("gemma3_text", 160, False),
        ("lfm2", 80, False),
        ("llama", 320, True),
    ],
)
def test_the_newest_pauses_and_goes_on_with_the_same_text(
    saved, check, caplog, name, size, drafted
):
    folder, prompts = saved(name), [tokens(12, seed) for seed in range(3)]
    asked = [{"logprobs": True}, {"stream": True}, {"seed": 9, "temperature": 1.5}]
    draft = ["--draft-model", saved(name, 1)] if drafted else []
    with served(folder, "--max-bytes", size * 1024, *draft) as client:
        alone = client.ask(prompts[2], 45, **asked[2]).tokens
        started = client.together(*[(p, 45, more) for p, more in zip(prompts, asked, strict=True)])
        replies = [finish(connection) for connection in started]
        now = client.at_rest()
    check(folder, prompts[0], replies[0], 45)
    check(folder, prompts[1], replies[1], 45)
    assert replies[2].tokens == alone and len(alone) == 45
    paused = [message.partition(":")[0] for message in caplog.messages if "paused" in message]
    assert paused[0] == replies[2].body["id"] and replies[0].body["id"] not in paused
    assert now["pauses_total"] == len(paused) and now["bytes live"] == 0


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_one_that_alone_outgrows_the_pool_is_told_why(saved, check, caplog, name):
    folder = saved(name)
    with served(folder, "--max-bytes", "64KiB") as client:
        for seed, (n_prompt, stream) in enumerate([(2000, False), (30, False), (30, True)]):
            caplog.clear()
            reply = client.ask(prompt := tokens(n_prompt, seed), ENDLESS, stream=stream)
            if n_prompt == 2000:
                assert reply.status == 400
                assert "can never fit" in reply.error and "--max-bytes" in reply.error
            else:
                check(folder, prompt, reply, len(reply.tokens))
                assert reply.finish_reason == "length" and "fills the pool's 64" in caplog.text
            for chat in range(4):
                check(folder, tokens(30, chat), client.ask(tokens(30, chat)))


def test_the_concurrency_flags_hold(saved):
    with served(saved(), "--decode-concurrency", 2, "--prompt-concurrency", 1) as client:
        started = client.together(*[(tokens(4, seed), ENDLESS, {}) for seed in range(3)])
        client.when({"requests running": 2, "requests waiting": 1})
        started[0].close()
        client.when({"requests running": 2, "requests waiting": 0})


def test_a_request_waits_while_the_device_has_no_room_for_its_recurrent_state(saved, monkeypatch):
    with served(saved("lfm2"), "--max-bytes", "4MB") as client:
        first = client.start(tokens(4), ENDLESS)
        until(lambda: client.metrics().get("bytes recurrent"))
        monkeypatch.setattr("kvcache.engine.budget.free_memory", lambda: 100)
        second = client.start(tokens(4, 1), 2)
        client.when({"requests running": 1, "requests waiting": 1})
        first.close()
        assert len(finish(second).tokens) == 2


def test_a_hybrid_whose_state_cannot_be_pooled_stays_within_the_budget(saved, check, monkeypatch):
    """Its stored prompts pin their pages, and must give way."""
    monkeypatch.setattr("kvcache.model.runner.probe_state", lambda *given: (given[3], None, "no"))
    folder = saved("lfm2")
    with served(folder, "--max-bytes", "100KiB") as client:
        driver = client.models.loaded.drivers[0]
        assert driver.stores_copies and driver.pool is not None
        del driver
        for seed in range(4):
            reply = check(folder, tokens(60, seed), client.ask(tokens(60, seed)))
            turn = [*tokens(60, seed), *reply.tokens, 3]
            assert check(folder, turn, client.ask(turn, 2, logprobs=True), 2).reused == 67
        check(saved(), tokens(70), client.ask(tokens(70), model=str(saved())))
        assert client.pool_bytes() <= 100 * 1024


def test_a_short_prompt_does_not_wait_for_a_long_prefill(saved):
    with served(saved(), "--prefill-step-size", 16) as client:
        long, short = client.together((tokens(50_000), 1, {}), (tokens(20, 1), 4, {}))
        assert len(finish(short).tokens) == 4
        long.close()
        n_computed = client.at_rest()["prefilled_tokens_total"] - 20
        assert 0 < n_computed < 5000
        assert client.ask(tokens(int(n_computed) + 5), 1).reused == n_computed


@pytest.fixture(scope="module")
def adapter(saved, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("adapter"), load(str(saved()))[0]
    settings = {"num_layers": 4, "lora_parameters": {"rank": 4, "scale": 8.0, "dropout": 0.0}}
    model.freeze()
    linear_to_lora_layers(model, 4, settings["lora_parameters"])
    trained = tree_flatten(model.trainable_parameters())
    weights = {name: 0.1 * mx.random.normal(weight.shape) for name, weight in trained}
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("flags", [[], ["--prompt-cache-size", 10]], ids=["pooled", "contiguous"])
def test_switching_back_reuses_what_is_still_there(saved, check, adapter, flags):
    prompt, base, other = tokens(40), saved(), saved(seed=1)
    with served(base, *flags) as client:
        for n_reused in (0, 39):
            for folder, tuned in ((base, None), (other, None), (base, adapter)):
                names = {"model": str(folder), "adapters": tuned and str(tuned)}
                reply = client.ask(prompt, logprobs=True, **names)
                assert check(folder, prompt, reply, adapter=tuned).reused == n_reused


def test_the_served_model_has_its_adapter_under_every_name(saved, check, adapter):
    with served(saved(), "--adapter-path", adapter) as client:
        (listed, *_) = json.loads(client.get("/v1/models")[1])["data"]
        for name in ("default_model", listed["id"], f"{saved()}/.", "claude-sonnet-5", "gpt-5.1"):
            reply = client.ask(tokens(5), 2, logprobs=True, model=name)
            assert check(saved(), tokens(5), reply, 2, adapter).body["model"] == name
        assert client.metrics()["model_loads_total"] == 1
        check(saved(), tokens(5), client.ask(tokens(5), 2, logprobs=True, adapters=""), 2)


@pytest.mark.parametrize("name", ["llama", "deepseek_v41"], ids=["pooled", "own cache"])
def test_a_model_that_was_retrained_meanwhile_reuses_nothing(saved, check, tmp_path, name):
    prompt = tokens(5)
    with served(save_tiny_model(tmp_path, name)) as client:
        client.ask(prompt)
        client.ask(prompt, model=str(saved("lfm2")))
        save_tiny_model(tmp_path, name, seed=1)
        assert check(saved(name, 1), prompt, client.ask(prompt, logprobs=True)).reused == 0


def test_all_models_share_one_budget(saved, check):
    hybrid, budget = saved("lfm2"), 400 * TOKEN
    with served(hybrid, "--max-bytes", budget) as client:
        for seed, folder in enumerate([hybrid, saved(), hybrid, saved(seed=1), saved(), hybrid]):
            prompts = [tokens(300, seed), tokens(20, 10 + seed)]
            started = client.together(*[(p, 4, {"model": str(folder)}) for p in prompts])
            for prompt, connection in zip(prompts, started, strict=True):
                check(folder, prompt, finish(connection), 4)
            assert client.at_rest()["bytes live"] == 0 and client.pool_bytes() <= budget


def test_what_another_model_pushed_out_comes_back_from_disk(saved, check, tmp_path):
    prompt = tokens(300)
    with served(saved(), "--max-bytes", 350 * TOKEN, "--disk", tmp_path) as client:
        client.ask(prompt, 1)
        client.ask(tokens(320), 1, model=str(saved(seed=1)))
        assert check(saved(), prompt, client.ask(prompt, logprobs=True)).reused == 299
        assert client.at_rest()["reused_tokens_total disk"] > 250


def test_newcomers_do_not_put_off_a_switch_for_ever(saved, check):
    with served(saved()) as client:
        other = {"model": str(saved(seed=1))}
        first, switching = client.together((tokens(4), ENDLESS, {}), (tokens(9), 8, other))
        assert len(client.ask(tokens(5), 2).tokens) == 2  # It may pass while an older one runs.
        client.when({"requests running": 1})
        passing = client.start(tokens(6), ENDLESS)
        client.when({"requests running": 2})
        first.close()
        client.when({"requests running": 1})
        late = client.start(tokens(7), ENDLESS)
        client.when({"requests running": 1, "requests waiting": 2})
        passing.close()
        check(saved(seed=1), tokens(9), finish(switching))
        late.close()


def test_the_last_layer_attends_only_where_its_logits_are_used(saved, check, monkeypatch):
    layers, attend = defaultdict(set), Step.attend

    def noting(cache, layer, queries, *args, **kwargs):
        layers[queries.shape[2]].add(layer)
        return attend(cache, layer, queries, *args, **kwargs)

    monkeypatch.setattr(Step, "attend", noting)
    with served(saved(), "--max-bytes", "1MB", "--prefill-step-size", 200) as client:
        check(saved(), tokens(300), client.ask(tokens(300)))
    assert layers[1] == layers[200] | {max(layers[1])} != layers[200] == layers[99]
