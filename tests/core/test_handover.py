"""After Ctrl-C and trim(0), a cache outside any pool can go to another thread."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from interrupts import interrupt_everywhere
from support import feed, held, new_cache, numbered

from kvcache import KVCache


def decode(cache):
    token = numbered(cache.offsets)
    mx.eval(cache.attend(0, token, token, -token))
    return cache


def interrupt_and_hand_over(action, **options):
    def set_up():
        # On `ops` the step turns the ring, and the window then comes round again.
        cache = decode(feed(new_cache(window=20, **options), range(49)))
        return feed(cache, range(50, 67))

    def check(cache):
        cache.trim(0)
        end = cache.offsets[0]
        assert thread.submit(held, cache).result() == [*range(end - 20, end)]

    with ThreadPoolExecutor(1) as thread:
        assert interrupt_everywhere(set_up, action, check, sample=4) > 50


@pytest.mark.parametrize("action", [decode, KVCache.fork])
def test_after_a_step_or_a_fork(target, action):
    interrupt_and_hand_over(action)


def test_a_call_that_only_reads_leaves_a_ring_on_ops_unturned():
    interrupt_and_hand_over(lambda c: c.run_step(c.attend, 0, numbered([0])), target="ops")
