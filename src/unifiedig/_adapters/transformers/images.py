"""An image-classification pipeline on PIL images. The attributions refer to its image processor's output."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import pandas as pd

from unifiedig._ir import CallArguments, Options, Outputs, Request
from unifiedig._networks.tensors import NetworkModel

_PIXELS = "pixel_values"


@dataclass(frozen=True)
class ImageNetwork:
    network: NetworkModel
    pipeline: Any
    #: As with texts, each entry of a plain list is a row.
    takes_documents = True

    def bind(self, background: Any, weights: Any, options: Options) -> "BoundImageModel":
        return BoundImageModel(self, background, weights, options)

    def preprocess(self, data: Any, argument: str) -> list[Any]:
        """Return the pixels that the pipeline makes of each PIL image in `data`, the parameter named `argument`."""
        from transformers.image_utils import is_pil_image

        images = list(data) if isinstance(data, list | tuple | pd.Series) else [data]
        for row, image in enumerate(images):
            if not is_pil_image(image):
                raise TypeError(
                    f"Row {row} of {argument} is a {type(image).__name__}; pass PIL.Image.open(path). For pixels that "
                    "are already processed, explain pipeline.model."
                )
        inputs = [self.pipeline.preprocess(image, **self.pipeline._preprocess_params) for image in images]
        if other_keys := sorted({key for entry in inputs for key in entry} - {_PIXELS}):
            raise ValueError(
                f"The pipeline's image processor returns {other_keys} besides {_PIXELS!r}. Explain pipeline.model, "
                "with the processor's output as X."
            )
        return [entry[_PIXELS][0] for entry in inputs]


class BoundImageModel:
    outputs: Outputs | None = None

    def __init__(self, model: ImageNetwork, background: Any, weights: Any, options: Options) -> None:
        self._model = model
        is_image = background is not None and not isinstance(background, Real)
        pixels = model.preprocess(background, "background") if is_image else background
        self._tensors = model.network.bind(pixels, weights, options)
        self.background = self._tensors.background

    def create_request(self, X: Any, arguments: CallArguments) -> Request:
        return self._tensors.create_request(self._model.preprocess(X, "X"), arguments)
