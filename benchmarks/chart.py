"""Draws docs/images/speed.png from the file that ``run.py values --json`` writes."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

rows = json.loads(Path(sys.argv[1]).read_text())["values"][::-1]
figure, axes = plt.subplots(figsize=(6.8, 4.2), layout="constrained")
bars = axes.barh([row["case"] for row in rows], [row["ratio"] for row in rows], color="#2a6fb0")
axes.bar_label(bars, fmt="%.0fx", padding=3)
axes.set_xlabel("Times as fast as the faster of XGBoost and shap-cuda, host array in and out")
axes.spines[["top", "right"]].set_visible(False)
axes.margins(x=0.08)
figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "speed.png", dpi=100)
