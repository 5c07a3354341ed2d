"""The README's picture: a bar for each of our times, with the peer's as 1."""

import matplotlib
from matplotlib.figure import Figure

OURS, PEER = "#2f6fb3", "#d5d8dc"


def draw(path, panels, caption):
    """`panels` has the ratio of each workload, by the title of its panel."""
    rows = [len(ratios) for ratios in panels.values()]
    longest = max(1, *(max(ratios.values()) for ratios in panels.values()))
    figure = Figure((7.5, 0.22 * sum(rows) + 0.4 * len(rows) + 0.6), layout="constrained")
    grid = figure.subplots(len(rows), sharex=True, squeeze=False, height_ratios=rows)
    for axes, (title, ratios) in zip(grid.flat, panels.items(), strict=True):
        axes.barh(list(ratios), 1, 0.8, color=PEER, label="the peer")
        bars = axes.barh(list(ratios), list(ratios.values()), 0.5, color=OURS, label="onnx2jax")
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        axes.set(xlim=(0, 1.1 * longest), ylim=(len(ratios) - 0.5, -0.5))
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    axes.set_xlabel(f"Time, with the peer's as 1; shorter is faster\n{caption}", fontsize=9)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower left", frameon=False, ncols=2, fontsize=9
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "onnx2jax"}):
        figure.savefig(path, metadata={"Date": None})
