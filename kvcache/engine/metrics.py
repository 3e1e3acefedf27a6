"""What the engine and its caches do, for Prometheus."""

import threading

import mlx.core as mx
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from .models import Models

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    """The scheduler sets these, so that reading them never waits for a pool's lock."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.fresh = threading.Event()
        """Set while no step has been taken since the gauges were."""

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvcache_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"kvcache_{name}", text, labels, registry=registry)

        self._bytes = gauge("bytes", "The memory of all models' caches.", "state")
        self._budget = gauge("budget_bytes", "The most that the pools may grow to.")
        self._checkpoints = gauge("checkpoint_bytes", "Recurrent state among the cached bytes.")
        self._device = gauge("device_bytes", "All that MLX has in use, the weights included.")
        self._requests = gauge("requests", "Requests in the server now.", "state")
        self._evictions = counter("evictions", "Blocks and checkpoints evicted.")
        self._n_evictions = 0
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that were admitted.")
        reused = counter("reused_tokens", "Prompt tokens that were not computed.", "source")
        self.from_memory, self.from_disk = reused.labels("memory"), reused.labels("disk")
        self.prefilled = counter("prefilled_tokens", "Tokens prefilled, after pauses too.")
        self.passes = counter("decode_passes", "Passes of the model for running replies.")
        self.drafted = counter("drafted_tokens", "Guessed tokens that such passes verified.")
        self.accepted = counter("accepted_tokens", "Those of them that became part of a reply.")
        self.ahead = counter("ahead_tokens", "Tokens computed while idle, for a likely next turn.")
        self.guesses = counter("guessed_turns", "Next turns, by what came of them.", "outcome")
        self.pauses = counter("pauses", "Times that a request gave way for lack of room.")
        self.loads = counter("model_loads", "Times that a model was loaded.")
        self.first_token = Histogram(
            "kvcache_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )

    def observe(self, models: Models, **requests: int) -> None:
        budget = models.budget
        stats = [pool.stats() for pool in budget.pools()]
        sizes = {
            "live": sum(s["live_bytes"] for s in stats),
            "cached": sum(s["cached_bytes"] for s in stats) + models.copies.nbytes,
            "free": sum(s["free_bytes"] for s in stats),
            "recurrent": sum(s["state_bytes"] for s in stats),
        }
        for state, n_bytes in sizes.items():
            self._bytes.labels(state).set(n_bytes)
        self._budget.set(budget.total)
        self._checkpoints.set(sum(s["checkpoint_bytes"] for s in stats))
        self._device.set(mx.get_active_memory())
        n_evictions = budget.past_evictions + sum(s["evictions"] for s in stats)
        self._evictions.inc(n_evictions - self._n_evictions)
        self._n_evictions = n_evictions
        for state, count in requests.items():
            self._requests.labels(state).set(count)
        self.fresh.set()
