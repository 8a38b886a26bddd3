"""Shows which words of a prompt make a language model write each token of its answer."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import shap
from transformers import pipeline

import unifiedig as uig

generator = pipeline("text-generation", "distilbert/distilgpt2")
prompt = "Marie lives in Paris and Kenji in Tokyo. They speak"
answer = " French and Japanese"
explanation = uig.Explainer(generator, " ")(prompt, target=answer, per_token=True).group("words")
print(explanation.top(1)[["output", "data", "attribution"]].round(2).to_string(index=False))

output = Path("output")
output.mkdir(exist_ok=True)
page = shap.plots.text(explanation.to_shap(), display=False)
(output / "language.html").write_text('<meta charset="utf-8">' + page, encoding="utf-8")

values = explanation.values[0].T
limit = np.quantile(np.abs(values), 0.97)  # The last word's attribution would dominate the color scale.
figure, axes = plt.subplots(figsize=(8, 2.2), layout="constrained")
axes.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
for (row, column), value in np.ndenumerate(values):
    color = "white" if abs(value) > limit / 2 else "black"
    axes.text(column, row, f"{value:z.1f}", ha="center", va="center", color=color)
axes.set_xticks(range(values.shape[1]), explanation.data[0])
axes.set_yticks(range(len(values)), explanation.output_names)
axes.tick_params(length=0, labeltop=True, labelbottom=False)
axes.spines[:].set_visible(False)
axes.set_title(
    "What each word of the prompt adds to the log-probability of distilgpt2's answer",
    fontsize="medium",
    color="dimgrey",
)
figure.savefig(output / "language.png", dpi=130)
