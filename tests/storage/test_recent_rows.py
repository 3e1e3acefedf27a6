"""Which recent tokens a pool keeps. Keys are left plain, so every hit is checked bit for bit."""

import json
import re

import mlx.core as mx
import pytest
from engine import TOKEN, Engine, rows, text
from support import assert_counts_agree, assert_same_bits, to_mlx

from kvcache import Pool
from kvcache.cli.plan import plan
from kvcache.spec import recurrence

KINDS = {"global": {}, "sliding": {"windows": [200, None]}, "hybrid": {"state_tokens": 20}}


def engine(recent=64, max_bytes=2**24, target="ops", **options):
    return Engine(max_bytes, value_bits=8, recent=recent, target=target, **options)


def n_plain(engine):
    """The tokens that stored prefixes have in rings, in each layer, but for rewritten replies."""
    index = engine.pool._block_pool.index
    kind = [r.thinned for r in index.retentions].index(True)
    nodes = (node for root in index._roots.values() for node in root.subtree())
    return 16 * sum(node.blocks[kind] >= 0 for node in nodes if node.blocks and not node.superseded)


def test_rungs_keep_both_bounds_and_are_never_wanted_back():
    before = []
    for end in range(1, 20_000, 37):
        rungs = recurrence.rungs(end)
        assert {n for n in rungs if n <= end - 37} <= set(before) and len(rungs) <= 14
        for below, above in zip([0, *rungs], [*rungs, end + 1], strict=True):
            last = above - 1  # The worst place to leave it.
            assert last - below <= end - last + 256 and (last < 512 or 2 * below >= last)
        before = rungs


@pytest.mark.parametrize(
    ("kind", "chunk"), [("global", 150), ("global", 6000), ("sliding", 2048), ("hybrid", 700)]
)
def test_a_long_prompt_keeps_few_and_a_branch_reuses_half(kind, chunk):
    served, prompt = engine(**KINDS[kind]), text(0, 6000)
    cache, _ = served.pool.open(prompt)
    served.feed(cache, prompt, chunk)
    live = served.pool.stats()
    served.pool.release(cache, prompt)
    assert n_plain(served) <= 1024
    codes = 6000 * 56 * len(served.windows)
    assert live["live_bytes"] + live["cached_bytes"] < 1.4 * codes
    for shared in 600, 1500, 3000, 4090, 5000, 5700, 5990:
        cache, n_reused = served.pool.open([*prompt[:shared], 1, 2])
        assert n_reused >= max(shared / 2, shared - (6000 - shared) - 256)
        served.check(cache, prompt[:n_reused])
    assert_counts_agree(served.pool)


def test_one_long_call_takes_no_room_for_the_rest(target):
    served, prompt = engine(target=target, max_bytes=250_000), text(0, 3000)
    cache, _ = served.pool.open(prompt)
    served.pool.release(served.feed(cache, prompt, chunk=3000), prompt)
    for rung in recurrence.rungs(3000):
        cache, n_reused = served.pool.open([*prompt[: rung + 3], 1, 2])
        assert n_reused == rung
        served.check(cache, prompt[:rung])


def test_rows_of_one_batch_keep_their_own(target):
    served, prompts = engine(target=target), [text(0, 1500), text(1, 700)]
    cache = type(served.pool.open()[0]).join([served.pool.open(p)[0] for p in prompts])
    x = mx.concatenate([to_mlx(rows([*p, *[0] * (1500 - len(p))], 0)) for p in prompts])
    cache.append(0, x, x, lengths=[1500, 700])
    for row, prompt in enumerate(prompts):
        served.pool.release(cache.fork([row]), prompt)
        for rung in recurrence.rungs(len(prompt)):
            assert served.serve([*prompt[:rung], 1]) == rung


@pytest.mark.parametrize(("kind", "reasoning"), [("global", 0), ("global", 60), ("hybrid", 0)])
def test_turns_do_not_add_up(kind, reasoning):
    served, chat, stored = engine(**KINDS[kind]), text(0, 300), 0
    for turn in range(14):
        answer = text(100 + turn, 50)
        assert served.serve(chat, text(200 + turn, reasoning) + answer) >= stored - 16
        stored = len(chat) + len(answer) * (not reasoning)
        chat += answer + text(300 + turn, 130)
    assert n_plain(served) <= 900
    assert_counts_agree(served.pool)


@pytest.mark.parametrize("kind", ["global", "hybrid"])
def test_a_shared_start_is_whole_from_the_third_prompt_on(kind):
    served, system = engine(**KINDS[kind]), text(0, 1900)
    first = system + text(1, 1500)
    served.serve(first, text(2, 40))
    assert served.serve(system + text(3, 300), text(4, 40)) >= 950
    served.serve(first + text(2, 40) + text(5, 2000), text(6, 40))
    assert served.serve(system + text(7, 300)) == 1900


def test_a_conversation_keeps_the_place_where_another_left_it():
    served, chat = engine(), text(0, 300)
    served.serve(chat, text(1, 1000))
    other = chat + text(1, 1000) + text(2, 10)
    served.serve(chat := chat + text(1, 1000) + text(3, 200), text(4, 30))
    served.serve(other, text(5, 10))
    for turn in range(2):
        served.serve(chat := chat + text(4, 30) + text(6 + turn, 700), text(4, 30))
    assert served.serve([*other, *text(5, 10), 1]) == 1320


def test_the_disk_gets_no_more_than_memory_keeps(tmp_path):
    prompt, written = text(0, 6000), []
    for recent in None, 64:
        options = {"weights": "w", "disk": tmp_path / str(recent)}
        served = engine(recent, **options)
        served.serve(prompt, text(1, 50))
        served.pool.close()
        written.append(served.pool.stats()["disk_written_bytes"])
    assert written[1] - written[0] < 1500 * TOKEN
    again = engine(**options)
    assert again.serve([*prompt[:3000], 1]) >= 1500
    assert again.serve([*prompt, *text(1, 50), 1]) == 6050
    again.pool.close()


@pytest.mark.parametrize(("window", "recent"), [(None, 64), (20, None)])
def test_rows_that_one_layer_skipped_are_not_stored_for_another(window, recent):
    served, prompt = engine(recent, 115_000, windows=[window] * 2), text(0, 400)
    for seed in range(1, 23):  # They leave no room for what lies behind a window.
        served.serve(text(seed, 48))
    cache, _ = served.pool.open()
    for layer, step in (0, 400), (1, 50):
        x = to_mlx(rows(prompt, layer))
        for at in range(0, 400, step):
            cache.append(layer, x[:, :, at : at + step], x[:, :, at : at + step])
    served.pool.release(cache, prompt)
    for shared in range(16, 401, 16):
        cache, n_reused = served.pool.open([*prompt[:shared], 1])
        for layer in range(2 * bool(n_reused)):
            keys = cache.read(layer)[0][:, :, -16:]
            assert_same_bits(keys, rows(prompt[:n_reused], layer)[:, :, -16:])
    assert n_reused == 400


def test_the_planned_max_bytes_holds_all_that_is_kept(tmp_path):
    config = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    printed = plan(str(tmp_path), 3000, 1, None, 2)
    max_bytes = re.search(r"--recent 64, --max-bytes is .* and (\S+) at 4, 4", printed)[1]
    shape = {"n_layers": 1, "n_kv_heads": 1, "head_dim": 32, "key_bits": 4, "value_bits": 4}
    pool = Pool(**shape, recent=64, max_bytes=max_bytes, target="ops")
    for length in 2500, 3000:
        for chat in range(2):
            cache, n_reused = pool.open([chat] * length)
            cache.append(0, *[mx.zeros((1, 1, length - n_reused, 32))] * 2)
            pool.release(cache, [chat] * length)
    stats = pool.stats()
    assert stats["evictions"] == 0 and stats["cached_bytes"] > 0.6 * pool.nbytes
