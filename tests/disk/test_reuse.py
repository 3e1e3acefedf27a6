"""What a pool finds on disk, and what it writes there."""

import mlx.core as mx
import numpy as np
import pytest
from disk_support import (
    SHAPES,
    after_restart,
    feed,
    files,
    new_pool,
    reused,
    state_after,
    store,
    text,
    turn,
)
from support import assert_counts_agree, assert_no_page_is_lost

TOKENS = text(0, 700)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_kind_of_layer_survives_a_restart(tmp_path, shape):
    with new_pool(tmp_path, shape) as pool:
        assert turn(pool, TOKENS[:600], TOKENS[600:]) == 0
    with new_pool(tmp_path, shape, max_bytes=2**21, grow=True, rollback=4) as pool:
        found = pool.lookup([*TOKENS, 1, 2])
        assert (found.n_reused, found.n_from_disk, found.reason) == (700, 700, "new")
        assert pool.stats()["cached_bytes"] == 0
        assert turn(pool, [*TOKENS, 1, 2], [3]) == 700
        assert pool.lookup([*TOKENS, 1, 2, 3, 4]).n_from_disk == 0
        assert reused(pool, [*TOKENS, 1, 2, 3]) == 703
        stats = pool.stats()
        assert (stats["reused_tokens"], stats["disk_reused_tokens"]) == (1403, 700)
        assert_counts_agree(pool)
    # Another reply to the same prompt.
    assert after_restart(tmp_path, TOKENS[:599], shape) == (
        592 if "checkpoints" in SHAPES[shape] else 599
    )


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": mx.float32},
        {"key_bits": 8, "value_bits": 4},
        {"value_bits": 8, "dtype": mx.float16},
    ],
    ids=str,
)
def test_every_format_on_every_target(tmp_path, target, options):
    store(tmp_path, TOKENS[:275], "everything", **options)
    assert after_restart(tmp_path, TOKENS[:275], "everything", **options) == 275
    assert after_restart(tmp_path, TOKENS[:275], "everything", target="ops", **options) == 275


@pytest.mark.parametrize("n_shared", [0, 1, 15, 16, 255, 256, 257, 530, 699])
def test_a_prompt_gets_every_token_that_it_shares(tmp_path, n_shared):
    store(tmp_path, TOKENS)
    with new_pool(tmp_path) as pool:
        prompt = TOKENS[:n_shared] + text(1, 30)
        found = pool.lookup(prompt)
        assert (found.n_reused, found.reason) == (n_shared, "differs" if n_shared else "new")
        assert turn(pool, prompt) == n_shared
    assert after_restart(tmp_path, prompt) == len(prompt)


def test_token_ids_may_take_all_64_bits(tmp_path):
    tokens = [-(2**63), 2**63 - 1, 2**24 + 1, -1, 2**40, 5]
    store(tmp_path, tokens)
    assert after_restart(tmp_path, tokens) == 6
    assert after_restart(tmp_path, [*tokens[:2], 1, *tokens[3:]]) == 2


def test_only_what_memory_lacks_is_read(tmp_path):
    store(tmp_path, TOKENS)
    with new_pool(tmp_path) as pool:
        assert reused(pool, TOKENS[:300]) == 300
        files(tmp_path)[0].unlink()
        assert pool.lookup([*TOKENS, 0]).n_from_disk == 400
        assert reused(pool, TOKENS) == 700


@pytest.mark.parametrize("shape", ["global", "sliding", "recurrent"])
def test_what_is_evicted_comes_back_from_disk(tmp_path, shape):
    with new_pool(tmp_path, shape, max_bytes=2**18 if shape != "recurrent" else 2**17) as pool:
        chats = [text(seed, 520) for seed in range(5)]
        for chat in chats:
            with pool._block_pool.lock:  # The writer gets no turn before the eviction.
                cache = pool.open()[0]
                feed(pool, cache, chat)
                state = {"checkpoint": state_after(pool, chat)}
                pool.release(cache, chat, **state if shape == "recurrent" else {})
        assert pool.flush()
        assert pool.lookup([*chats[0], 0]).n_from_disk == 520
        assert [reused(pool, chat) for chat in chats] == [520] * 5
        assert_no_page_is_lost(pool)


@pytest.mark.parametrize("shape", ["sliding", "everything"])
def test_a_longer_match_in_memory_without_its_window_does_not_hide_the_disks(tmp_path, shape):
    store(tmp_path, TOKENS[:300], shape)
    with new_pool(tmp_path, shape) as pool:
        with pytest.MonkeyPatch.context() as unseen:
            unseen.setattr(pool, "_tier", None)
            turn(pool, TOKENS)
        index = pool._block_pool.index
        with pool._block_pool.lock, pool._block_pool.changing():
            for node in index.stored(("tiny", None), np.array(TOKENS).tobytes()).line[1:30]:
                index.forget(node, node.blocks[0])
        assert pool.lookup(TOKENS[:400]).n_from_disk == reused(pool, TOKENS[:400]) == 300
