"""Draws the block's times, as `python -m benchmarks block --json FILE` wrote them.

python -m benchmarks.chart FILE docs/images/block.png
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

_OURS, _PEER = "#d9480f", "#868e96"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    result = next(row for row in json.loads(arguments.results.read_text())["results"] if row["case"] == "block")
    seconds = {row["name"]: min(row["seconds"]) for row in result["contenders"]}
    approximate = {row["name"] for row in result["contenders"] if row["note"]}
    groups = {"Exact": seconds.keys() - approximate, "Approximate": approximate}
    groups = {title: sorted(names, key=seconds.get) for title, names in groups.items() if names}

    figure = Figure(figsize=(7, 1.2 + 0.32 * len(seconds)), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=list(map(len, groups.values())))
    for axes, (title, names) in zip(panels[:, 0], groups.items(), strict=True):
        colours = [_OURS if name.startswith("anyreel") else _PEER for name in names]
        axes.bar_label(axes.barh(names, [seconds[name] for name in names], color=colours), fmt="%.1f s", padding=3)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    panels[-1, 0].set_xlabel(f"Seconds for one Wan block at {result['problem']}, {result['dtype']}")
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
