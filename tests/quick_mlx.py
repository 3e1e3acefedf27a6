"""Imported before MLX, this puts quick_mlx.cpp between its library and the system's.

Only for the Linux CPU wheel, and only in this process: those that tests start run MLX as it is.
"""

import importlib.util
import os
import shutil
from pathlib import Path

from native import COMPILER, SANITIZE, build

_MLX = Path(importlib.util.find_spec("mlx").submodule_search_locations[0])
USED = _MLX.with_name("mlx_cpu.libs").exists() and bool(shutil.which(COMPILER)) and not SANITIZE

if USED:
    # The library is loaded as a dependency, and DEEPBIND has it look in its dependant first.
    _LINK = ["-Wl,--no-as-needed", f"-L{_MLX}/lib", "-lmlx", f"-Wl,-rpath,{_MLX}/lib"]
    build(Path(__file__).with_suffix(".cpp").read_text(), ["-O2", *_LINK], os.RTLD_DEEPBIND)
