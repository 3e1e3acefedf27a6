"""Run the Python snippets of a Markdown page, in order, in one namespace and a scratch folder."""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import real_model


def snippets(page: Path) -> list[str]:
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def run(page: Path) -> int:
    """Returns how many there were."""
    found, namespace = snippets(page), {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for number, snippet in enumerate(found, 1):
            if real_model.DOCUMENTED in snippet:
                snippet = snippet.replace(real_model.DOCUMENTED, real_model.name())
            exec(compile(snippet, f"{page.name}, snippet {number}", "exec"), namespace)
    return len(found)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(f"{name}: {run(Path(name))} snippets ran")
