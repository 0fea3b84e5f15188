"""Draw docs/banking77.svg from the Banking77 results of optimize_real.py. It needs matplotlib."""

import json
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
from optimize_real import RESULT_DIRECTORY

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "docs" / "banking77.svg"
ROW_COUNT = 10_000
METHODS = {
    "optimize": "declaim optimize",
    "dspy-knn": "DSPy KNNFewShot",
    "dspy-labeled": "DSPy LabeledFewShot",
    "dspy-random-search": "DSPy random search",
}


def project_total(result, unit):
    """Return the search's count of `unit`, plus the test rows' count scaled to `ROW_COUNT` rows."""
    return result.get(f"search_{unit}", 0) + result.get(f"test_{unit}", 0) / len(result["scores"]) * ROW_COUNT


def main():
    results = [json.loads((RESULT_DIRECTORY / f"banking-{method}.json").read_text()) for method in METHODS]
    panels = [
        ("Accuracy", "{:.0%}", [fmean(result["scores"]) for result in results]),
        ("Model calls", "{:,.0f}", [project_total(result, "requests") for result in results]),
        ("Cost, in millions of tokens", "{:.2f}", [project_total(result, "tokens") / 1e6 for result in results]),
    ]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "declaim"}
    figure, axes = plt.subplots(1, len(panels), figsize=(9, 2.1), sharey=True, layout="constrained")
    colors = ["#9ca3af" if method.startswith("dspy") else "#2563eb" for method in METHODS]
    for panel_axes, (title, label_format, values) in zip(axes, panels, strict=True):
        bars = panel_axes.barh(list(METHODS.values()), values, color=colors)
        panel_axes.bar_label(bars, fmt=label_format, padding=3)
        panel_axes.set_title(title, loc="left", fontsize=11)
        panel_axes.set(xticks=[], xlim=(0, 1.3 * max(values)))
        panel_axes.tick_params(left=False)
        panel_axes.spines[:].set_visible(False)
    axes[0].invert_yaxis()
    caption = f"Calls and tokens: the search, plus {ROW_COUNT:,} rows at the rate measured on the test rows."
    figure.supxlabel(caption, fontsize=9, color="#4b5563")
    figure.savefig(OUTPUT_PATH, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
