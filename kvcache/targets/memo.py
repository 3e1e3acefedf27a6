"""What earlier processes found out about this machine: passes, races and the best tuning.

Each finding is a small file of its own, put in place whole, so processes need no lock. It holds a
digest of its circumstances, its question and its answer. A file that is damaged, or came from
elsewhere, fails that digest and counts as absent, and the work is done again.
"""

import hashlib
import json
import os
import platform
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from . import sources

FOLDER_VARIABLE = "KVCACHE_CACHE_DIR"
_LARGEST_FILE = 4096


def folder() -> Path:
    usual = "~/Library/Caches" if sys.platform == "darwin" else os.getenv("XDG_CACHE_HOME")
    root = os.getenv(FOLDER_VARIABLE) or Path(usual or "~/.cache", "kvcache")
    return Path(root, "devices").expanduser()


def _device_info() -> dict[str, Any]:
    """Of the GPU, where kernels run whatever the default device is."""
    return mx.device_info(mx.Device(mx.gpu if mx.device_count(mx.gpu) else mx.cpu))


def device_name() -> str:
    return str(_device_info().get("device_name", "unknown"))


def mlx_version() -> str:
    return str(mx.__version__)  # type: ignore[attr-defined]


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


@cache
def source_digest() -> str:
    """Of the kernels, and of the Python that launches and tests them."""
    here = Path(__file__).parent
    paths = [*sources.FOLDER.rglob("*.metal"), *sources.FOLDER.rglob("*.h")]
    paths += [*here.glob("*.py"), here.parent / "spec" / "formats.py"]
    return _digest(sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths))


class Memo:
    """Answers that hold for one target on this device, with these kernels.

    Unless `lasting`, they also hold only until the system or MLX is updated.
    """

    def __init__(self, target: str, lasting: bool = False) -> None:
        device = (
            device_name(),
            _device_info().get("architecture"),
            _device_info().get("memory_size"),
        )
        software = () if lasting else (platform.system(), platform.version(), mlx_version())
        self._scope = _digest(target, device, software, source_digest())

    def _path(self, question: str) -> Path:
        return folder() / self._scope / f"{_digest(question)}.json"

    def _entry(self, question: str, answer: Any) -> dict[str, Any]:
        digest = _digest(self._scope, question, answer)
        return {"question": question, "answer": answer, "digest": digest}

    def recall(self, question: str) -> Any:
        """The answer, or None."""
        # RuntimeError is for a user with no home folder, and for JSON that is nested too deep.
        with suppress(OSError, ValueError, TypeError, KeyError, RuntimeError):
            path = self._path(question)
            if path.is_file() and path.stat().st_size <= _LARGEST_FILE:
                entry = json.loads(path.read_bytes())
                if entry == self._entry(question, entry["answer"]):
                    return entry["answer"]
        return None

    def remember(self, question: str, answer: Any) -> bool:
        """Returns whether the answer could be saved."""
        with suppress(OSError, RuntimeError):
            path = self._path(question)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                draft = Path(scratch, path.name)
                draft.write_text(json.dumps(self._entry(question, answer)), encoding="utf-8")
                draft.replace(path)
            return True
        return False

    def forget(self) -> None:
        with suppress(OSError, RuntimeError):
            shutil.rmtree(folder() / self._scope)
