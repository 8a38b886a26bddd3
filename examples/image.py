"""Shows which part of a photo leads ResNet-50 to its label."""

from pathlib import Path

import matplotlib.pyplot as plt
import shap
from PIL import Image
from skimage import data
from transformers import pipeline

import unifiedig as uig

classifier = pipeline("image-classification", "microsoft/resnet-50")
explanation = uig.Explainer(classifier)(Image.fromarray(data.coffee()))
print(explanation.output_names, explanation)

Path("output").mkdir(exist_ok=True)
shap.plots.image(explanation.to_shap(), labels=explanation.output_names, show=False)
plt.savefig("output/image.png", bbox_inches="tight")
