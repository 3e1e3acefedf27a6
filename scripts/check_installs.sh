#!/usr/bin/env bash
# Install from a wheel, an sdist and a git URL, each in a clean environment outside the checkout.
# The git URL gives the last commit. Then run the main tests on the oldest MLX and mlx-lm that are
# allowed. The whole suite runs on the newest, which is what a plain install takes.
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
  env/bin/kvcache check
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

oldest=$(env/bin/python -c '
from kvcache.spec.versions import TESTED
print(*(f"{name}=={versions[0]}" for name, versions in TESTED.items()))')
echo "== $oldest"
$uv pip install -q --python env "kvcache[test] @ $wheel"
$uv pip uninstall -q --python env mlx-vlm # It needs a newer MLX.
# shellcheck disable=SC2086
$uv pip install -q --python env "kvcache[lm] @ $wheel" $oldest
cd "$root"
"$scratch/env/bin/python" -m pytest -q -n auto -m "not real_model" \
  tests/{core/test_cache,step/test_attention,files/test_files,targets/test_targets}.py \
  tests/storage/test_{memory,pool}.py tests/lm/test_{lm,lm_prompts,families}.py tests/server \
  --ignore tests/server/test_images.py
