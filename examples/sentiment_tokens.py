"""Shows which words make DistilBERT call a review positive (red) or negative (blue)."""

from pathlib import Path

import matplotlib.pyplot as plt
import shap
from transformers import pipeline

import unifiedig as uig

classifier = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
reviews = [
    "The plot makes no sense, but the music is lovely.",
    "A talented cast is wasted on a dull script.",
]
explanation = uig.Explainer(classifier, "[PAD]")(reviews)

print(explanation)
print(explanation.to_frame()[["data", "attribution"]].round(2).to_string())

output = Path("output")
output.mkdir(exist_ok=True)
page = shap.plots.text(explanation.to_shap(), display=False)
(output / "sentiment_tokens.html").write_text('<meta charset="utf-8">' + page, encoding="utf-8")
shap.plots.bar(explanation.to_shap(), show=False)
plt.savefig(output / "sentiment_tokens.png", bbox_inches="tight")
