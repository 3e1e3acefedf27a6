"""The three plots of docs/benchmarks.md, each from the rows of one suite."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator, PercentFormatter
from result import Result

_OURS, _PALE, _PEER = "#2f6db5", "#9dc0e6", "#8a8a8a"


def _figure(title: str, note: str, height: float) -> Figure:
    figure = Figure(figsize=(8, height), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", weight="bold")
    figure.get_layout_engine().set(rect=(0, 0.3 / height, 1, 1 - 0.3 / height))
    figure.text(0.01, 0.1 / height, note, color="#555555", size=8.5)
    return figure


def _bare(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def recomputed(rows: list[Result], device: str) -> Figure:
    note = "Six simulated agents. A working set is the memory that holds all their conversations."
    figure = _figure("Prompt tokens computed, in the same memory (fewer is better)", note, 3.2)
    rows = [row for row in rows if "memory" in row.details]
    models = list(dict.fromkeys(row.details["model"] for row in rows))
    panels = figure.subplots(1, len(models), sharey=True)
    for model, axes in zip(models, map(_bare, panels), strict=True):
        own = [row for row in rows if row.details["model"] == model]
        sizes = [f"{row.details['memory']:g}" for row in own]
        axes.plot(sizes, [row.peer for row in own], "s--", color=_PEER, label="mlx-lm")
        axes.plot(sizes, [row.ours for row in own], "o-", color=_OURS, label="kvcache")
        axes.set_title(model, size=10)
        axes.set_xlabel("Working sets", size=9)
    panels[0].set_ylim(0, 1.1 * max(max(row.ours, row.peer) for row in rows))
    panels[0].yaxis.set_major_formatter(EngFormatter(sep=""))
    panels[0].legend(frameon=False, fontsize=9)
    return figure


def shapes(rows: list[Result], device: str) -> Figure:
    rows = [row for row in rows if "live_bytes" in row.details and row.name.startswith("1 on")]
    note = f"100% reads the stored tokens once, at the speed of a copy. {device}, not an Apple GPU."
    title = "How near a decoding step comes to the memory limit, at 128K tokens"
    figure = _figure(title, note, 1.3 + 0.3 * len(rows))
    axes = _bare(figure.subplots())
    names = [row.name.partition(", ")[2].replace(" x ", " heads of ") for row in rows]
    bars = axes.barh(names, [row.ratio for row in rows], color=_OURS, height=0.65)
    axes.bar_label(bars, fmt="{:.0%}", padding=-32, color="white")
    axes.axvline(1, color=_PEER, linestyle="--", zorder=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_yaxis()
    return figure


def families(rows: list[Result], device: str) -> Figure:
    names = list(dict.fromkeys(row.details["family"] for row in rows))
    note = f"Tiny MLPs, so real models gain less. {device}: on a Mac, stock attention differs."
    title = "Decoding speed at 64K tokens, against mlx-lm's own cache"
    figure = _figure(title, note, 1.4 + 0.45 * len(names))
    axes = _bare(figure.subplots())
    ways = ("engine", "the engine", _OURS), ("attached", "attached, in generate_step", _PALE)
    for i, (way, label, colour) in enumerate(ways):
        own = [row for row in rows if row.details["way"] == way]
        places = [names.index(row.details["family"]) + 0.36 * (i - 0.5) for row in own]
        gains = [row.ratio - 1 for row in own]
        bars = axes.barh(places, gains, 0.34, left=1, color=colour, label=label)
        axes.bar_label(bars, [f" {row.ratio:.2f}x " for row in own], size=8)
    axes.set_xscale("log")
    ratios = [1, *(row.ratio for row in rows)]
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5x", "same", "2x", "4x", "8x"])
    axes.set_xlim(min(ratios) / 1.2, max(ratios) * 1.2)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(names)), names)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend(frameon=False, fontsize=9, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    return figure


BY_SUITE = {"recomputed": recomputed, "shapes": shapes, "families": families}
