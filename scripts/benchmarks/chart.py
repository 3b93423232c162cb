"""The README's chart: networks beside the ordinary CNN, and operators beside their fastest peer."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import headline
from .figures import NETWORKS, digits, ratio
from .results import Results, machines, seconds

COLOURS = dict(zip(NETWORKS, ("#777777", "#bbbbbb", "#a6d9ae", "#55b366", "#17702a"), strict=True))
FASTER, SLOWER = "#55b366", "#cc6655"


def _networks(axes: Axes, results: Results) -> None:
    shown = {title: results[name] for name, title in headline.NETWORK_CASES.items() if name in results}
    width = 0.9 / len(NETWORKS)
    for slot, (contender, label) in enumerate(NETWORKS.items()):
        bars = {
            index + (slot - (len(NETWORKS) - 1) / 2) * width: multiple
            for index, record in enumerate(shown.values())
            if (multiple := ratio(seconds(record, contender), seconds(record, "cudnn tf32")))
        }
        if bars:
            drawn = axes.bar(list(bars), list(bars.values()), width, color=COLOURS[contender], label=label)
            axes.bar_label(drawn, fmt="{:.1f}", fontsize=8)
    axes.set_title(
        "A training step, as a multiple of the TF32 CNN's (lower is better)", loc="left", fontsize=10
    )
    axes.set_xticks(range(len(shown)), [title.split()[0] for title in shown])
    axes.margins(y=0.25)
    axes.yaxis.set_visible(False)
    if axes.containers:
        axes.legend(frameon=False, ncols=3, loc="upper left", fontsize=8)


def _operators(axes: Axes, results: Results) -> None:
    duels = list(headline.duels(results))
    gains = [duel.theirs / duel.ours for duel in duels]
    titles = [duel.title.replace("`", "") for duel in duels]
    axes.barh(
        titles, [gain - 1 for gain in gains], left=1, color=[FASTER if g > 1 else SLOWER for g in gains]
    )
    for row, (duel, gain) in enumerate(zip(duels, gains, strict=True)):
        axes.text(max(gain, 1) * 1.06, row, f"{digits(gain)}x {duel.peer}", va="center", fontsize=8)
    axes.set_title("Speed over the fastest peer (log scale)", loc="left", fontsize=10)
    axes.set_xscale("log")
    axes.set_xlim(min([*gains, 1]) / 1.2, max([*gains, 1]) * 5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)


def draw(results: Results, path: Path) -> None:
    shown = {name: results[name] for name in headline.CASES if name in results}
    figure = Figure((11, 3.6), layout="constrained")
    for axes, plot in zip(figure.subplots(1, 2, width_ratios=(5, 3)), (_networks, _operators), strict=True):
        plot(axes, shown)
        axes.tick_params(labelsize=9, length=0)
        axes.spines[["left", "top", "right"]].set_visible(False)
    cards = ", ".join(dict.fromkeys(machine.split(",")[0] for machine in machines(shown)))
    figure.supxlabel(cards or "Not measured", fontsize=8)
    with matplotlib.rc_context({"svg.hashsalt": "cupyops", "svg.fonttype": "none"}):  # small, and repeatable
        figure.savefig(path, metadata={"Date": None})
