"""Nothing is stored that is not finite, or that the device may have dropped."""

import threading

import mlx.core as mx
import pytest
from disk_support import (
    after_restart,
    feed,
    new_pool,
    reused,
    settle,
    state_after,
    store,
    text,
    turn,
)
from support import assert_no_page_is_lost

from kvcache import KVCacheError, Pool
from kvcache.storage import finite

TOKENS = text(0, 320)
FORMATS = [{"dtype": mx.float16}, {"key_bits": 8, "value_bits": 4}]


def overflow(pool, n_clean, n_tokens, first_chunk=0):
    """A model whose attention feeds its next layer. One token's value is too large for float16."""
    cache, shape = pool.open()[0], (1, 2, n_tokens, 16)
    huge = mx.where(mx.arange(n_tokens)[:, None] == n_clean, mx.inf, 0)
    for part in slice(first_chunk), slice(first_chunk, n_tokens):
        x = mx.random.normal(shape, pool.options["dtype"])[:, :, part]
        for layer in range(pool.options["n_layers"] if x.size else 0):
            x = cache.attend(
                layer, x, x, x + huge[part].astype(x.dtype) * (layer == 0) if not layer else x
            )
    pool.release(cache, TOKENS[:n_tokens])


def assert_finite_from(pool, n_expected):
    cache, n_reused = pool.open([*TOKENS, 0])
    x = mx.ones((1, 2, 1, 16), pool.options["dtype"])
    assert n_reused in n_expected
    for layer in range(pool.options["n_layers"]):
        assert mx.isfinite(cache.attend(layer, x, x, x)).all()


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_only_the_tokens_before_an_overflow_are_stored(tmp_path, target, options, caplog):
    with new_pool(tmp_path, **options) as pool:
        overflow(pool, 37, 38, first_chunk=37)
        assert_finite_from(pool, [37])
    assert "NaN at offset 37" in caplog.text
    with new_pool(tmp_path, **options) as pool:
        assert_finite_from(pool, [37])


@pytest.mark.parametrize("shape", ["global", "sliding"])
def test_nor_are_the_earlier_tokens_of_its_chunk_that_it_spoilt(tmp_path, shape):
    with new_pool(tmp_path, shape, dtype=mx.float16) as pool:
        overflow(pool, 300, 301, first_chunk=200)
        assert_finite_from(pool, [200] if shape == "global" else range(200, 301))


@pytest.mark.parametrize(
    "options", [{"window": [512, 512, 512, None]}, {"key_bits": 8, "value_bits": 4, "recent": 64}]
)
def test_the_check_reads_the_right_rows_where_layers_share_a_buffer(target, options):
    pool = Pool(n_layers=4, n_kv_heads=2, head_dim=128, max_bytes="8MB", **options)
    for layer, at in (0, 33), (1, 20), (2, 5), (3, 17), (None, 34):
        pool.clear()
        cache = pool.open()[0]
        for own in range(4):
            x = mx.ones((1, 2, 34, 128)) / (mx.arange(34)[:, None] != (at if own == layer else -1))
            cache.append(own, x, x)
        pool.release(cache, TOKENS[:34])
        assert pool.lookup(TOKENS).n_reused == at


@pytest.mark.parametrize("layer", range(4))
@pytest.mark.parametrize("side", range(2))
def test_one_element_in_any_layer_is_enough(monkeypatch, layer, side):
    monkeypatch.setattr(finite, "_MOST_BYTES", 5000)
    pool = Pool(
        n_layers=4,
        n_kv_heads=[1, 2, 2, 1],
        head_dim=16,
        window=[24, None, None, 24],
        max_bytes=2**20,
    )
    cache = pool.open()[0]
    for own, heads in enumerate([1, 2, 2, 1]):
        pair = [mx.full((1, heads, 150, 16), 3e38, mx.bfloat16) for _ in range(2)]
        pair[side][0, -1, 131, -1] = [mx.nan, -mx.inf][side] if own == layer else 0
        cache.append(own, *pair)
    pool.release(cache.fork(), TOKENS[:150])
    assert pool.lookup(TOKENS).n_reused == 131
    pool.release(cache, TOKENS[:150])  # Now some of its blocks are known.
    assert pool.lookup(TOKENS).n_reused == 131


def test_a_trimmed_nan_is_no_reason_to_refuse():
    pool = new_pool(None)
    feed(pool, cache := pool.open()[0], TOKENS[:20])
    for layer in range(2):
        cache.append(layer, *[mx.full((1, 2, 1, 16), mx.nan)] * 2)
    cache.trim(1)
    pool.release(cache, TOKENS[:20])
    assert reused(pool, TOKENS) == 20


def test_only_new_tokens_are_read_for_the_check(monkeypatch):
    pool, read = new_pool(None), []
    turn(pool, TOKENS)
    gather = pool._arenas.target.gather
    monkeypatch.setattr(
        pool._arenas.target,
        "gather",
        lambda r, plan: read.append(plan.rows[0].count) or gather(r, plan),
    )
    turn(pool, [*TOKENS, 1, 2, 3], checked=False)
    assert read == [3, 3]


def spoil_last_checkpoint(pool):
    feed(pool, cache := pool.open(TOKENS[:300])[0], TOKENS)
    state = state_after(pool, TOKENS)
    state[0][1, 7] = mx.inf
    pool.release(cache, TOKENS, checkpoint=state)


def test_a_checkpoint_that_is_not_finite_is_left_out(tmp_path):
    with new_pool(tmp_path, "recurrent") as pool:
        spoil_last_checkpoint(pool)
        assert reused(pool, TOKENS) == 292
    assert after_restart(tmp_path, TOKENS, "recurrent") == 292


@pytest.mark.parametrize("shape", ["global", "sliding", "recurrent"])
def test_what_an_earlier_release_wrote_is_checked_when_it_is_read(tmp_path, shape, caplog):
    with pytest.MonkeyPatch.context() as unchecked, new_pool(tmp_path, shape) as pool:
        unchecked.setattr(finite, "_flaws", lambda _, axes=None: mx.array(0.0))
        spoil_last_checkpoint(pool) if shape == "recurrent" else overflow(pool, 300, 301, 300)
    with new_pool(tmp_path, shape) as pool:
        assert_finite_from(pool, [292 if shape == "recurrent" else 300])
    assert "infinity or a NaN" in caplog.text


@pytest.mark.parametrize("bits", [(8, 4), (4, None), (None, 8)], ids=str)
@pytest.mark.parametrize("side", range(2))
def test_so_is_either_side_of_a_quantized_row(tmp_path, bits, side):
    options = {"n_layers": 2, "key_bits": bits[0], "value_bits": bits[1]}
    with pytest.MonkeyPatch.context() as unchecked, new_pool(tmp_path, **options) as pool:
        unchecked.setattr(finite, "_flaws", lambda _, axes=None: mx.array(0.0))
        cache, rows = pool.open()[0], mx.ones((2, 2, 1, 2, 280, 16))
        rows[1, side, 0, 1, 270, 5] = mx.inf
        for layer in range(2):
            cache.append(layer, *rows[layer])
        pool.release(cache, TOKENS[:280])
    with new_pool(tmp_path, **options) as pool:
        assert_finite_from(pool, [270])


def test_a_file_that_waits_takes_no_block_whose_number_has_a_new_use(tmp_path):
    """A repeat replaces the rows that the first file was to have, and frees their blocks."""
    shape = {"window": [40, None], "checkpoints": True}
    first = list(range(100))
    turns = [(first, [1000] * 30), (first, [1001]), (first + [502] * 620, [1002] * 30)]
    with new_pool(tmp_path, max_bytes=2**23, **shape) as pool:
        for prompt, reply in turns:
            turn(pool, prompt, reply)
            settle(pool)
    assert [after_restart(tmp_path, a + b, **shape) for a, b in turns] == [130, 101, 750]


class FailingDevice:
    """As Metal under MLX: some work is dropped, and its thread's next synchronize() raises once."""

    def __init__(self, pool, patch):
        self._target, self._patch, self._failed_on = pool._arenas.target, patch, set()
        synchronize = mx.synchronize

        def raising(*stream):
            synchronize(*stream)
            if (
                own := (threading.get_ident(), repr(stream[0] if stream else self._stream()))
            ) in self._failed_on:
                self._failed_on.remove(own)
                raise RuntimeError("[METAL] Command buffer execution failed: Internal Error.")

        patch.setattr(mx, "synchronize", raising)
        patch.setattr(self._target, "schedule", mx.eval)  # `ops` would notice sooner than a GPU.

    def _stream(self):
        return mx.default_stream(mx.default_device())

    def drop_next(self, operation="transfer"):
        launch = getattr(self._target, operation)

        def dropped(*_):
            self._failed_on.add((threading.get_ident(), repr(self._stream())))
            self._patch.setattr(self._target, operation, launch)

        self._patch.setattr(self._target, operation, dropped)


def restore(pool, device):
    device.drop_next()
    pool.open(TOKENS)


def prefetch(pool, device):
    device.drop_next()
    pool.prefetch(TOKENS).result(30)


def copy_a_checkpoint(pool, device):
    feed(pool, cache := pool.open()[0], text(1, 50))
    device.drop_next()
    pool.release(cache, text(1, 50), checkpoint=state_after(pool, text(1, 50)))


def copy_on_write(pool, device):
    cache = pool.open([*text(2, 40), 0])[0]
    device.drop_next()
    feed(pool, cache, [*text(2, 40), 0])
    pool.release(cache, [*text(2, 40), 0], checkpoint=state_after(pool, [*text(2, 40), 0]))


def grow(pool, device):
    cache = pool.open()[0]
    device.drop_next()
    feed(pool, cache, text(1, 4000))


def step_on_another_stream(pool, device):
    cache = pool.open()[0]
    device.drop_next("append")
    with mx.stream(mx.new_stream(mx.default_device())):
        feed(pool, cache, text(1, 50))
    pool.release(cache, text(1, 50), checkpoint=state_after(pool, text(1, 50)))


def write(pool, device):
    turn(pool, text(1, 50))
    device.drop_next()
    assert not pool.flush()


def tell(pool, device):
    pool.device_failed()


@pytest.mark.parametrize(
    "action",
    [
        restore,
        prefetch,
        copy_a_checkpoint,
        copy_on_write,
        grow,
        step_on_another_stream,
        write,
        tell,
    ],
)
def test_after_a_device_error_nothing_that_it_may_have_touched_is_used(tmp_path, action, caplog):
    store(tmp_path, TOKENS, "recurrent")
    with new_pool(tmp_path, "recurrent", grow=True, target="ops") as pool:
        turn(pool, text(2, 40))
        feed(pool, live := pool.open()[0], text(3, 30))
        assert pool.flush()
        with pytest.MonkeyPatch.context() as patch:
            if action in (write, tell):
                action(pool, FailingDevice(pool, patch))
            else:
                with pytest.raises(RuntimeError, match="Command buffer"):
                    action(pool, FailingDevice(pool, patch))
        assert pool.device_errors == 1
        assert pool.lookup(text(2, 41), disk=False).n_reused == 0 and "has failed" in caplog.text
        pool.release(live.fork(), text(3, 30), checkpoint=state_after(pool, text(3, 30)))
        for use in lambda: live.save(tmp_path / "a"), lambda: feed(pool, live, text(3, 31)):
            with pytest.raises(KVCacheError, match="device has failed"):
                use()
        wanted = {320: TOKENS, 40: [*text(2, 40), 0], 0: text(1, 50) + text(3, 30)}
        assert [reused(pool, tokens) for tokens in wanted.values()] == [*wanted]
        assert reused(pool, text(3, 30)) == 0
        live.reset()
        feed(pool, live, text(4, 30))
        pool.release(live, text(4, 30), checkpoint=state_after(pool, text(4, 30)))
    assert [after_restart(tmp_path, text(n, 50), "recurrent") for n in (1, 3, 4)] == [0, 0, 30]
    assert_no_page_is_lost(pool)


def test_an_array_of_another_thread_is_no_device_error():
    pool, lazy = new_pool(None, "recurrent"), []
    turn(pool, TOKENS)
    thread = threading.Thread(target=lambda: lazy.append(mx.arange(9.0) + 1))
    thread.start()
    thread.join()
    with pytest.raises(RuntimeError, match="in current thread"):
        pool.checkpoint(pool.open(TOKENS)[0], lazy, 100)
    assert pool.device_errors == 0 and pool.lookup([*TOKENS, 0], disk=False).n_reused == 320
