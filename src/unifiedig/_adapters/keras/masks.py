"""Keeps the masks that Keras computes from the data constant along each path, at their value for the explained row."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import keras

from unifiedig._adapters.keras.layers import get_first_argument, patch_method, structure_inputs
from unifiedig._networks.contract import Inputs, RowCopyKey


class _AllMasksRecorded(BaseException):
    """Stops a forward pass after the last mask. Not an `Exception`, which Keras would wrap."""


class RowMasks:
    """Records the masks in a forward pass on the explained rows, and replays them in the pass on the path points."""

    def __init__(self, model: keras.Layer) -> None:
        self._model = model
        self.layers = [layer for layer in model._flatten_layers() if _creates_mask(layer)]
        #: The number of masks in one forward pass; None before the first pass.
        self._mask_count: int | None = None

    @contextmanager
    def hold_masks(self, inputs: Inputs) -> Iterator[Inputs]:
        """Patch the masking layers to use the rows' masks, and yield `inputs` without the `RowCopyKey` entries."""
        path_inputs: Inputs = {key: tensor for key, tensor in inputs.items() if not isinstance(key, RowCopyKey)}
        if len(path_inputs) == len(inputs):
            yield path_inputs
            return
        masks = iter(
            self._record_masks({key: inputs.get(RowCopyKey(key), tensor) for key, tensor in path_inputs.items()})
        )
        current_masks: dict[int, Any] = {}

        def call_with_mask(layer: keras.Layer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            mask = current_masks[id(layer)] = next(masks)
            if type(layer).call is not keras.layers.Masking.call:
                return original(*args, **kwargs)
            return keras.ops.where(keras.ops.expand_dims(mask, -1), get_first_argument(args, kwargs), 0)

        def compute_mask(layer: keras.Layer, *_: Any, **__: Any) -> Any:
            return current_masks[id(layer)]

        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(patch_method(layer, "call", partial(call_with_mask, layer)))
                stack.enter_context(patch_method(layer, "compute_mask", partial(compute_mask, layer)))
            yield path_inputs

    def _record_masks(self, rows: Inputs) -> list[Any]:
        masks: list[Any] = []

        def record_mask(layer: keras.Layer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            masks.append(layer.compute_mask(get_first_argument(args, kwargs)))
            if len(masks) == self._mask_count:
                raise _AllMasksRecorded
            return original(*args, **kwargs)

        with ExitStack() as stack, suppress(_AllMasksRecorded):
            for layer in self.layers:
                stack.enter_context(patch_method(layer, "call", partial(record_mask, layer)))
            self._model(structure_inputs(self._model, rows), training=False)
        self._mask_count = len(masks)
        return masks


def _creates_mask(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.Masking) or (isinstance(layer, keras.layers.Embedding) and layer.mask_zero)
