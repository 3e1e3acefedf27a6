"""The snippets in the docs and the docstrings run, and so do the examples."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest
import real_model
import run_snippets

from kvcache import cache, pool, standalone

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCUMENTED = real_model.DOCUMENTED
downloads = pytest.mark.real_model


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[downloads] * (DOCUMENTED in "".join(found)))
        for page in PAGES
        if (found := run_snippets.snippets(page))
    ],
)
def test_snippets(page):
    # In a process of their own, since they leave models attached.
    command = [sys.executable, ROOT / "scripts/run_snippets.py", page]
    assert "snippets ran" in output_of(command)


@pytest.mark.parametrize("module", [cache, pool, standalone])
def test_docstrings(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_files_exist(page):
    named = set(re.findall(r"[\w./-]+\.(?:py|h|metal|sh)\b", page.read_text("utf-8")))
    named -= {"utils.h"}  # MLX's
    assert [name for name in named if not is_source(name.removeprefix("../"))] == []


def is_source(name):
    """Pages name a file from the root, or from any folder of the package or the kernels."""
    folders = ("kvcache", "metal_src", "examples", "benchmarks", "scripts", "tests")
    return (ROOT / name).exists() or any(any((ROOT / f).rglob(name)) for f in folders)


def output_of(command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_bare_loop():
    assert "(same)" in output_of([sys.executable, ROOT / "examples/bare_loop.py"])


@downloads
def test_the_example_that_generates():
    name = real_model.name()
    command = [sys.executable, ROOT / "examples/generate.py", "--model", name, "--max-tokens", "3"]
    printed = output_of([*command, "--window", "40", "--key-bits", "8", "--recent", "8"])
    reply = "The sky" if name == DOCUMENTED else r"\n{4}The"
    assert re.search(rf"{reply}.*\n\n[\d.]+ tokens/s, cache [\d.]+ MiB, target \w+", printed)


def test_the_manual_shows_what_the_agents_print():
    printed = output_of([sys.executable, ROOT / "examples/agents.py"])
    assert f"```text\n{printed}```" in (ROOT / "docs/pool.md").read_text("utf-8")


def test_a_short_soak():
    command = [sys.executable, ROOT / "scripts/soak.py", "--operations", "5000", "--streams", "2"]
    assert " 0 wrong rows" in output_of(command)
