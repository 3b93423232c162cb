"""The README's chart: each peer's time on the headline cases, as a multiple of ours."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .results import Results, seconds
from .tables import PEERS

HEADLINE = {
    "adder/C/forward": "adder 3x3, 64 channels\nforward",
    "adder/C/grad_input": "adder\ninput gradient",
    "adder/C/grad_weight": "adder\nweight gradient",
    "memory/lrn/128x256x27x27-f16": "lrn\nfloat16",
    "memory/lrn+backward/128x96x55x55-f32": "lrn\nforward + backward",
    "memory/smooth_l1_loss_and_grad/67108864-f32-mean": "smooth L1\nvalue + gradient",
    "memory/logsigmoid/67108864-bf16": "logsigmoid\nbfloat16",
}
COLOURS = {"ours": "#2a9d3f", "compile": "#4477aa", "xla": "#ddaa33", "eager": "#999999"}


def draw(results: Results, path: Path) -> None:
    """Writes nothing if no headline case has been measured."""
    shown = {
        title: results[name] for name, title in HEADLINE.items() if name in results and seconds(results[name])
    }
    if not shown:
        return
    figure = Figure((11, 3.8), layout="constrained")
    axes = figure.subplots()
    width = 0.88 / len(COLOURS)
    for slot, (contender, colour) in enumerate(COLOURS.items()):
        bars = {
            index + (slot - (len(COLOURS) - 1) / 2) * width: theirs / ours
            for index, record in enumerate(shown.values())
            if (theirs := seconds(record, contender)) and (ours := seconds(record))
        }
        if bars:
            label = PEERS.get(contender, "cupyops")
            drawn = axes.bar(list(bars), list(bars.values()), width, color=colour, label=label, log=True)
            axes.bar_label(drawn, fmt=lambda value: f"{value:.{int(value < 10)}f}", fontsize=8)
    cards = ", ".join(dict.fromkeys(record["machine"].split(",")[0] for record in shown.values()))
    axes.set_title(f"Time as a multiple of cupyops' on {cards} (lower is better, log scale)", loc="left")
    axes.set_xticks(range(len(shown)), list(shown), fontsize=9)
    axes.set_ylim(bottom=0.5)
    axes.yaxis.set_visible(False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=len(COLOURS), loc="upper right")
    with matplotlib.rc_context({"svg.hashsalt": "cupyops", "svg.fonttype": "none"}):  # small, and repeatable
        figure.savefig(path, metadata={"Date": None})
