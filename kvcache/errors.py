"""The package's own errors. Bad arguments raise ValueError, TypeError or IndexError instead."""


class KVCacheError(Exception):
    """The base of every error that kvcache defines."""


class CacheOverflowError(KVCacheError):
    """The tokens do not fit. The cache is as it was before the call."""


class RollbackError(KVCacheError):
    """A sliding layer has evicted tokens that the call needs. The cache is as it was."""


class DeviceMemoryError(CacheOverflowError, ValueError):
    """The storage asked for is larger than the device's free memory."""


class CacheFileError(KVCacheError, ValueError):
    """A file is not a cache that this version can load."""


class SaveError(CacheFileError, OSError, RuntimeError):
    """A file could not be written whole."""


class StepError(KVCacheError, ValueError):
    """The call does not fit where the cache stands in a step."""


class TrimPastStartError(RollbackError, ValueError):
    """trim() was asked for more tokens than a row holds."""
