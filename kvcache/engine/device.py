"""Noticing that the device has dropped some work, before any token that came of it is sent."""

import mlx.core as mx

from ..errors import KVCacheError
from ..lm.driver import Copies
from ..pool import Pool
from ..storage.device_errors import DeviceErrors


class DeviceWatch:
    """For one loaded model. MLX raises such an error only once, and in any thread."""

    def __init__(self, pools: list[Pool], copies: Copies) -> None:
        self._pools, self._copies, self._own = pools, copies, DeviceErrors()
        self._known = self._count()

    def _count(self) -> int:
        return self._own.count + sum([pool.device_errors for pool in self._pools])

    def confirm(self, tokens: mx.array) -> None:
        """Wait for these, and raise unless the device has really computed them."""
        mx.eval(tokens)
        mx.async_eval(tokens + tokens)  # A wait that comes late raises nothing, but a launch does.
        if self._count() != self._known:
            raise KVCacheError("The device has dropped some work.")

    def saw(self, error: Exception) -> None:
        if isinstance(error, RuntimeError):
            self._own.saw(error)

    def recovers(self) -> bool:
        """Whether there was an error since the last call. Then memory forgets every prompt."""
        if self._count() == self._known:
            return False
        for pool in self._pools:
            pool.device_failed()
        self._copies.shrink(0)
        self._known = self._count()
        return True
