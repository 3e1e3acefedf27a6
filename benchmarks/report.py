"""Redraw the tables and plots of the manual from the rows that run.py and quality.py wrote."""

import argparse
import json
import re
import sys
from operator import itemgetter
from pathlib import Path
from typing import Any

import plots
from result import Result
from run import SUITES

DOCS = Path(__file__).resolve().parents[1] / "docs"
KEPT = Path(__file__).with_name("results.json")
# Each table's rows, as a suite and a pattern for their names. The other rows stay in KEPT.
TABLES = {
    "memory": [
        ("pool", "chats"),
        ("server", "tokens"),
        ("prefill", "temporaries"),
        ("latent", "2,048.*temporaries"),
        ("model", "Peak"),
        ("sparse", "bytes|temporaries"),
        ("disk_counts", "Written.*B(, with the exit)?$"),
    ],
    "drafts": [("drafts_modelled", ""), ("engine", "^Drafts|first two")],
    "engine": [("engine", "gap|same|seed"), ("images", ""), ("server", "HTTP"), ("streams", "")],
    "instructions": [("instructions", "")],
    "time": [
        ("attention", r"128K$|128K, (pooled|\d bits)|rows"),
        ("shapes", "FlashAttention"),
        ("prefill", r"\d$|force_fused|pieces$"),
        ("latent", r"[Ks]$(?<!temporaries)"),
        ("sparse", "(K|bandwidth)$"),
        ("recent", ""),
        ("model", r"step|prefill, \d+K|edit"),
        ("hybrid", "step|edit|prefill"),
        ("first_use", "second"),
        ("disk", r"Restore \w+$|against prefill|Decode|Identity"),
    ],
}
_RUN = itemgetter("model", "text", "tokens", "exact_history", "name")
_OPPOSITES = {"smaller": "larger", "fewer": "more", "faster": "slower"}
_UNITS = {"us": "µs", "tok": "tokens"}


def _figure(value: float, unit: str) -> str:
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{digits} {_UNITS.get(unit, unit)}"


def _table(rows: list[Result]) -> str:
    lines = ["| Work | kvcache | Compared with | Ratio | Target |", "|---" * 5 + "|"]
    for row in rows:
        meaning, times = row.meaning.replace("faster than mlx-lm", "mlx-lm's speed"), row.ratio
        if times < 1 and (opposite := _OPPOSITES.get(meaning.split()[0])):
            meaning, times = " ".join([opposite, *meaning.split()[1:]]), 1 / times
        ratio = f"{times:.2f}x {meaning}{', on CUDA only' * row.cuda_only}"
        target = "" if row.target is None else f"{row.target:.3g}x, {row.verdict.lower()}"
        figures = _figure(row.ours, row.unit), _figure(row.peer, row.unit)
        lines.append(f"| {' | '.join([row.name, *figures, ratio, target])} |")
    return "\n".join(lines)


def _quality(rows: list[dict[str, Any]], copying: bool) -> str:
    """A row for each setting, and a column for each model and text."""
    cells: dict[str, dict[str, str]] = {}
    for row in rows:
        if "copy" in row and not row["exact_history"]:
            name = re.sub(r"recent (\d+)", r"`recent=\1`", row["name"].removeprefix("kvcache "))
            run = f"{row['model'].removesuffix('-Instruct')}, {row['text']}"
            own = row["copy"] if copying else row
            share = own["right" if copying else "same_top_token"]
            cells.setdefault(name, {})[run] = f"{own['kl']:.5f}; {share:.1%}"
    runs = sorted({run for own in cells.values() for run in own})
    lines = [f"| Cache | {' | '.join(runs)} |", "|---" * (1 + len(runs)) + "|"]
    for name, own in cells.items():
        if copying or name != "float32":
            lines.append(f"| {name} | {' | '.join(own.get(run, '') for run in runs)} |")
    return "\n".join(lines)


def _hardware(results: dict[str, Any]) -> str:
    suites: dict[str, list[str]] = {}
    for name, suite in results.items():
        where = "{device}, MLX {mlx}, mlx-lm {mlx-lm}".format(**suite["about"])
        suites.setdefault(where, []).append(f"`{name}`{' (in part)' * bool(suite['failure'])}")
    if others := [f"`{name}`" for name in SUITES if name not in results]:
        suites["**Not run at real sizes**"] = others
    return "\n".join(f"- {where}: {', '.join(names)}." for where, names in suites.items())


def _fill(path: Path, texts: dict[str, str]) -> None:
    page = path.read_text(encoding="utf-8")
    for name, text in texts.items():
        head, start, rest = page.partition(f"<!-- {name} -->")
        _, end, tail = rest.partition("<!-- end -->")
        if not end:
            sys.exit(f"{path} has no <!-- {name} --> with an <!-- end --> after it.")
        page = f"{head}{start}\n\n{text}\n\n{end}{tail}"
    path.write_text(page, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help=f"files to merge into {KEPT.name}")
    results = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    quality = results.pop("quality", [])
    for path in parser.parse_args().results:
        found = json.loads(path.read_text())
        quality = [*{_RUN(row): row for row in quality + found.pop("quality", [])}.values()]
        for name, suite in found.items():
            if suite["rows"] and suite["about"]["mode"] == "real":
                results[name] = suite
            else:
                print(f"Left out {name}, which has no rows at real sizes.")
    results = {name: results[name] for name in SUITES if name in results}
    KEPT.write_text(json.dumps(results | {"quality": quality}, indent=1) + "\n")
    tables = {"quality": _quality(quality, False), "copying": _quality(quality, True)}
    _fill(DOCS / "quantization.md", tables)

    rows = {name: [Result(**row) for row in suite["rows"]] for name, suite in results.items()}
    texts = {"hardware": _hardware(results)}
    shown: list[Result] = []
    for name, wanted in TABLES.items():
        picked = [r for suite, key in wanted for r in rows.get(suite, []) if re.search(key, r.name)]
        if name == "time":  # The last table takes every miss that no other shows.
            missed = (r for own in rows.values() for r in own if r.verdict == "MISSED")
            picked += [row for row in missed if row not in shown + picked]
        texts[name], shown = _table(picked) if picked else "", shown + picked
    for name, draw in plots.BY_SUITE.items():
        texts[name] = ""
        if name in rows:
            figure = draw(rows[name], results[name]["about"]["device"])
            figure.savefig(DOCS / f"{name}.png", dpi=110)
            texts[name] = f"![{figure.get_suptitle()}]({name}.png)"
    _fill(DOCS / "benchmarks.md", texts)
    print(f"Wrote {KEPT}, and the pages and plots in {DOCS}.")


if __name__ == "__main__":
    main()
