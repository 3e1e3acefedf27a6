#!/usr/bin/env bash
# Install from a wheel, an sdist and a git URL, each in a clean environment outside the checkout.
# The git URL gives the last commit. Then run the core tests on the oldest MLX that is allowed.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv tools
tools/bin/pip install -q uv
uv=tools/bin/uv
# uv follows pip's certificates only when told to.
export UV_NATIVE_TLS=1
$uv build -q --python tools/bin/python --out-dir dist "$root"
wheel=$(echo "$PWD"/dist/*.whl)

for source in "$wheel" "$PWD"/dist/*.tar.gz "git+file://$root"; do
  echo "== $source"
  rm -rf env
  $uv venv -q --python tools/bin/python env
  $uv pip install -q --python env "kvcache @ $source"
  env/bin/python -m kvcache check
  env/bin/python - <<'PYTHON'
import importlib.util
from pathlib import Path

import kvcache
from kvcache.targets import sources

package = Path(kvcache.__file__).parent
assert importlib.util.find_spec("mlx_lm") is None
assert "site-packages" in package.parts and (package / "py.typed").exists()
assert sources.FOLDER == package / "metal_src"
assert all(sources.assemble("attend", {}, cuda)[1] for cuda in (False, True))
PYTHON
  $uv pip install -q --python env "kvcache[lm] @ $source"
  env/bin/python "$root/scripts/run_snippets.py" "$root/README.md"
done

oldest=$(sed -n 's/.*"mlx>=\([0-9.]*\),.*/\1/p' "$root/pyproject.toml")
echo "== MLX $oldest"
$uv pip install -q --python env "kvcache[test] @ $wheel" "mlx==$oldest"
cd "$root"
"$scratch/env/bin/python" -m pytest -q -n auto -m "not real_model" \
  tests/test_{cache,attention,quantized,files,memory,targets,uploads,pool,lm,lm_prompts}.py
