"""Tell the user about a wait once it gets long."""

import time

from tqdm import tqdm

from ..spec.arguments import show_bytes
from .folder import log

PATIENCE = 2.0
"""Seconds before the first word, and between lines in a log."""


class ProgressBar:
    """A bar on a terminal, and lines in the log elsewhere."""

    def __init__(self, doing: str, n_bytes: int) -> None:
        self._doing, self._n_bytes, self._bar = doing, n_bytes, None
        self._told = time.monotonic()

    def reached(self, n_bytes: int) -> None:
        late = time.monotonic() - self._told >= PATIENCE
        if late and self._bar is None:
            self._bar = tqdm(
                desc=self._doing,
                total=self._n_bytes,
                initial=n_bytes,
                unit="B",
                unit_scale=True,
                leave=False,
                disable=None,
            )
        if self._bar is not None and not self._bar.disable:
            self._bar.update(n_bytes - self._bar.n)
        elif late:
            self._told = time.monotonic()
            log.info("%s: %s of %s", self._doing, show_bytes(n_bytes), show_bytes(self._n_bytes))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
