"""A repeated prompt gets the very rows that it used before, though each computation rounds anew."""

import random
from itertools import count

import mlx.core as mx
import numpy as np
import pytest
from disk_support import SHAPES, new_pool, text

every_kind = pytest.mark.parametrize("shape", ["global", "sliding", "recurrent", "everything"])
_passes = count(1)


class Request:
    """It cuts its passes as an engine does. Each row and state tells which pass made it."""

    def __init__(self, pool, shape, prompt, **options):
        self.pool, self.prompt, self.recurrent = pool, prompt, "checkpoints" in SHAPES[shape]
        self.cache, self.n_reused = pool.open(prompt, **options)
        self.state, self.cuts = self.cache.checkpoint, []

    def feed(self, stop, mark=None):
        mark, n = mark or next(_passes), stop - self.cache.offsets[0]
        for layer in range(self.pool.options["n_layers"]):
            heads = self.cache.layer(layer).n_kv_heads
            x = mx.full((1, heads, n, 16), mark, mx.float32)
            self.cache.append(layer, x, x)
        self.state = [mx.array([mark])] if self.recurrent else None

    def seen(self):
        layers = range(self.pool.options["n_layers"])
        rows = [self.cache.read(layer)[0][0, 0, :, 0].tolist() for layer in layers]
        return self.cache.offsets, rows, self.state and self.state[0].item()

    def prefill(self):
        """Notes all that it sees at each offset from which a repeat might go on."""
        n, self.used = len(self.prompt), {self.n_reused: self.seen()}
        wanted = self.pool.checkpoint_offsets(self.cache, n - 1 - self.n_reused)
        wanted *= self.recurrent
        for stop in sorted({*wanted, n - 1} - {self.n_reused}):
            self.feed(stop)
            self.used[stop] = self.seen()
            if stop in wanted:
                self.pool.checkpoint(self.cache, self.state)
        return self

    def finish(self, reply, shared=False):
        for stop in {len(self.prompt): 0, len(self.prompt) + len(reply): 0}:
            self.feed(stop)
        self.pool.release(self.cache, self.prompt + reply, checkpoint=self.state, shared=shared)
        return self

    def assert_repeated_in(self, pool, shape):
        repeat = Request(pool, shape, self.prompt)
        assert repeat.n_reused >= len(self.prompt) - 17
        assert repeat.seen() == self.used[repeat.n_reused]


def pool_of(folder, shape):
    return new_pool(folder, shape, dtype=mx.float32, max_bytes=2**23)


def assert_repeated(request, folder, shape):
    """From memory, and in another process."""
    request.assert_repeated_in(request.pool, shape)
    assert request.pool.flush()
    request.assert_repeated_in(request.pool, shape)
    with pool_of(folder, shape) as later:
        request.assert_repeated_in(later, shape)


@pytest.mark.sweep
@every_kind
@pytest.mark.parametrize("seed", range(3))
def test_whatever_was_computed_before(tmp_path, shape, seed):
    rng, known = random.Random(seed), [text(seed, 330)]
    with pool_of(tmp_path, shape) as pool:
        for n in range(9):
            base = rng.choice(known)
            prompt = base[: rng.choice([330, 330, 333, rng.randrange(40, len(base))])]
            prompt += text(n, rng.choice([0, 0, 3, 40]))
            if rng.random() < 0.4:
                pool.clear(disk=False)
            # One that began before the other had ended, or left the disk alone, computes again.
            request = Request(pool, shape, prompt, disk=rng.random() < 0.5)
            if rng.random() < 0.4:
                other = prompt[: len(prompt) - rng.choice([0, 5])]
                Request(pool, shape, other).prefill().finish(text(50 + n, rng.choice([0, 1, 30])))
            reply = text(rng.randrange(3), rng.choice([0, 2, 40]))
            assert_repeated(request.prefill().finish(reply), tmp_path, shape)
            known.append(prompt + reply)


@every_kind
def test_among_many_replies_to_the_same_prompt(tmp_path, shape):
    prompt = text(0, 45)
    with pool_of(tmp_path, shape) as pool:
        last = Request(pool, shape, prompt)
        for token in range(0, 40, 2):
            Request(pool, shape, prompt).prefill().finish([token] * 9)
        assert pool.flush()
        assert_repeated(last.prefill().finish([21] * 9), tmp_path, shape)


@pytest.mark.parametrize("written_first", [False, True])
def test_beside_a_checkpoint_that_another_took_just_after_its_own(tmp_path, written_first):
    prompt = text(0, 100)
    with pool_of(tmp_path, "recurrent") as pool:
        request = Request(pool, "recurrent", prompt)
        Request(pool, "recurrent", prompt[:96]).prefill().finish([], shared=True)
        assert not written_first or pool.flush()
        assert_repeated(request.prefill().finish([1]), tmp_path, "recurrent")


def test_where_its_files_are_shorter_than_those_of_the_others(tmp_path, monkeypatch):
    prompt = text(0, 230)
    with pool_of(tmp_path, "global") as pool:
        requests = [Request(pool, "global", prompt[:220] + text(n, 9)) for n in range(1, 9)]
        last = Request(pool, "global", prompt)
        for request in requests:
            request.prefill().finish([])
            assert pool.flush()
        monkeypatch.setattr("kvcache.disk.backlog.FILE_BYTES", 2**15)
        assert_repeated(last.prefill().finish([1]), tmp_path, "global")


def test_after_a_window_was_evicted(tmp_path):
    with new_pool(None, "sliding", dtype=mx.float32, max_bytes=220_000) as pool:
        Request(pool, "sliding", text(0, 600)).prefill().finish([1])
        request = Request(pool, "sliding", text(0, 150))
        assert pool.lookup(request.prompt)[1:3] == (149, "evicted")
        request.prefill().finish([1]).assert_repeated_in(pool, "sliding")


@every_kind
def test_rows_from_chunks_on_a_grid_are_the_same_whatever_was_stored(tmp_path, shape):
    def run(pool, prompt):
        """Each chunk's rows depend on where it starts and ends. Only whole ones are stored."""
        n_whole = (len(prompt) - 1) // 64 * 64
        while (n := pool.lookup(prompt[: n_whole + 1], namespace="seeded").n_reused) % 64:
            n_whole = n - n % 64
        request = Request(pool, shape, prompt[: n_whole + 1], namespace="seeded")
        pool.end_prompt(request.cache, len(prompt))
        for stop in range(request.n_reused + 64, len(prompt), 64):
            request.feed(stop, mark=1000 * request.cache.offsets[0] + stop)
            if request.recurrent:
                pool.checkpoint(request.cache, request.state)
        seen = request.seen()
        pool.release(request.cache, prompt[: seen[0][0]], checkpoint=request.state)
        return request.n_reused, seen

    prompts = [text(0, 400), text(0, 400), text(0, 300) + text(1, 90), text(0, 400) + text(2, 99)]
    cold = [run(pool_of(None, shape), prompt)[1] for prompt in prompts]
    for least in [0, 384, 0, 384], [256, 384, 384, 448]:
        with pool_of(tmp_path, shape) as pool:
            Request(pool, shape, prompts[0]).prefill().finish([1])
            n_reused, warm = zip(*(run(pool, prompt) for prompt in prompts), strict=True)
        assert list(warm) == cold and (np.array(n_reused) >= least).all(), n_reused
