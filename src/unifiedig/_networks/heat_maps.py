"""Heat maps: attributions of an image model without a background, with one value for each pixel."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from unifiedig._inputs.stacking import stack_dense
from unifiedig._ir import Array, AssembledResult, Batch, CallArguments, Options, Outputs, Paths, ResultChunk
from unifiedig._ir.deletion import DeletionGroup, DeletionPoints
from unifiedig._ir.memory import compute_batch_size
from unifiedig._networks import arrays
from unifiedig._networks.contract import (
    IMAGE_KEY,
    PATCH_GATES_KEY,
    FeatureGrid,
    Inputs,
    Key,
    Network,
    restore_structure,
)
from unifiedig._networks.function import NetworkFunction
from unifiedig._networks.gates import CLOSED_LOG_GATE, GateFunction
from unifiedig._networks.loaders import read_data_loader
from unifiedig._networks.resampling import blur_images, spread_cells, spread_patches
from unifiedig._networks.tensor_request import TensorRequest
from unifiedig._networks.tensors import NetworkModel
from unifiedig._solvers.quadrature.rule import BisectionDefaults

#: The rank of (rows, channels, height, width).
_IMAGE_BATCH_RANK = 4
#: The options that apply only to an explicit background.
_BACKGROUND_OPTIONS = ("paired", "n_baselines", "standard_error", "categorical_features")
#: The estimate is about three times the actual error. The rule lowers this tolerance where attention is sharp.
_PATCH_DEFAULTS = BisectionDefaults(
    rtol=0.06,
    completeness_rtol=0.05,
    node_limit=257,
    hint="The model is very steep in its attention gates; run it in float32, or pass attribute_after.",
)


class ImageCapableModel(NetworkModel):
    """A model whose networks implement `Network.prepare_heat_map`, and so need no background."""

    def bind(self, background: Any, weights: Any, options: Options) -> Any:
        if background is not None:
            return super().bind(background, weights, options)
        return BoundHeatMapModel(self, weights, options)


class BoundHeatMapModel:
    outputs: Outputs | None = None
    background = None

    def __init__(self, model: NetworkModel, weights: Any, options: Options) -> None:
        names = [name for name in _BACKGROUND_OPTIONS if getattr(options, name)]
        if names or weights is not None:
            name = names[0] if names else "baseline_weights"
            raise ValueError(
                f"{name} requires a background, but background is None. Pass a background, or omit {name}."
            )
        model.open_network().require_heat_map_support()
        self._model = model
        self._options = options

    def create_request(self, X: Any, arguments: CallArguments) -> "HeatMapRequest":
        network = self._model.open_network()
        inputs, image_key = _read_images(X, network)
        images = inputs[image_key]
        grid = network.prepare_heat_map(arrays.take_rows(inputs, slice(1)), image_key)
        if grid.layer is None:
            inputs = {IMAGE_KEY if key is None else key: part for key, part in inputs.items()}
            inputs[PATCH_GATES_KEY] = np.zeros((len(images), grid.cell_count), np.float32)
            baselines = dict.fromkeys(inputs) | {PATCH_GATES_KEY: np.full(grid.cell_count, CLOSED_LOG_GATE)}
            options = self._options
        else:
            baselines = dict.fromkeys(inputs) | {image_key: blur_images(images)}
            options = replace(self._options, paired=True, attribute_after=grid.layer)
        bound_model = NetworkModel(lambda: network).bind(restore_structure(baselines), None, options)
        request = bound_model.create_request(restore_structure(inputs), arguments)
        return HeatMapRequest(request, grid, image_key, images)


def _read_images(X: Any, network: Network) -> tuple[Inputs, Key]:
    """Return the inputs in X as arrays with a sample axis, and the key of the images among them."""
    parts = read_data_loader(X, network) if arrays.is_loader(X) else arrays.split_inputs(X, "X", network)
    inputs = {key: np.asarray(part) for key, part in parts.items()}
    if 0 in inputs:
        inputs = (
            {None: inputs[0]} if len(inputs) == 1 else dict(zip(network.input_names, inputs.values(), strict=False))
        )
        if len(inputs) < len(parts):
            raise ValueError(f"X is a tuple of {len(parts)} inputs; expected one array or a list of images.")
    image_key = IMAGE_KEY if IMAGE_KEY in inputs or not (0 in parts or len(inputs) == 1) else next(iter(inputs))
    if image_key not in inputs:
        raise ValueError(
            f"background is None, which requires images under the key {IMAGE_KEY!r}, but X has the keys "
            f"{list(inputs)}. Pass a background, or for texts use unifiedig.TextModel(model, tokenizer)."
        )
    if len(inputs) == 1:
        (images,) = inputs.values()
        inputs = {image_key: images[None] if images.ndim == _IMAGE_BATCH_RANK - 1 else images}
    if inputs[image_key].ndim != _IMAGE_BATCH_RANK:
        raise ValueError(
            f"background is None, which requires images of shape (rows, channels, height, width), but X has shape "
            f"{inputs[image_key].shape}. For other inputs pass a background, such as 0 or rows of the training data."
        )
    return inputs, image_key


class HeatMapRequest:
    """Sums the values of `request` over the channels of each cell of `grid`, and spreads them over the pixels.

    A batch has one feature for each cell. Any class tokens share a last one, which belongs to the whole image.
    """

    def __init__(self, request: TensorRequest, grid: FeatureGrid, image_key: Key, images: Array) -> None:
        self._request = request
        self._grid = grid
        self._image_key = image_key
        self._images = images
        self._image_shape = images.shape[2:]
        self.attribute_after = grid.layer
        self.outputs = request.outputs
        self.n_rows = request.n_rows
        self.n_values = self.n_rows * prod(self._image_shape)

    @property
    def default_target(self) -> str | None:
        """``"predicted"`` for a multiclass classifier, since each class costs its own backward passes."""
        is_multiclass = self.outputs.kind in ("scores", "probabilities") and self.outputs.output_count > 2
        return "predicted" if is_multiclass else None

    def select_outputs(self, entries: Array) -> "HeatMapRequest | None":
        selected = self._request.select_outputs(entries)
        if selected is None:
            return None
        request = copy(self)
        request._request = selected
        request.outputs = selected.outputs
        return request

    def iter_batches(self) -> Iterator[Batch]:
        convert = _convert_to_gates if self._grid.layer is None else self._group_by_cell
        return map(convert, self._request.iter_batches())

    def _group_by_cell(self, batch: Batch) -> Batch:
        grid = self._grid
        token_cells = np.r_[np.full(grid.prefix_count, grid.cell_count), np.arange(grid.cell_count)]
        channel_count = batch.paths.rows.shape[1] // len(token_cells)
        source = np.tile(token_cells, channel_count) if grid.is_channels_first else token_cells.repeat(channel_count)
        paths = replace(batch.paths, source=source, n_features=token_cells.max() + 1)
        build_fallback = batch.fallback
        if build_fallback is None:
            return replace(batch, paths=paths)
        return replace(batch, paths=paths, fallback=lambda row_ids: self._group_by_cell(build_fallback(row_ids)))

    def iter_deletion_groups(self) -> Iterator[DeletionGroup]:
        delete = self._close_gates if self._grid.layer is None else self._blur_pixels
        batch_size = compute_batch_size(self._images[0].size)
        for row in range(self.n_rows):
            yield DeletionGroup(np.array([row]), np.ones(1), partial(delete, row), batch_size, prod(self._image_shape))

    def _blur_pixels(self, row: int, points: DeletionPoints) -> Array:
        """Return the outputs for the image `row` with the deleted pixels taken from its blurred copy."""
        image = self._images[row]
        images = np.where(points.build_mask().reshape(-1, 1, *self._image_shape), blur_images(image), image)
        return self._request.predict_replaced(np.full(len(images), row), {self._image_key: images})

    def _close_gates(self, row: int, points: DeletionPoints) -> Array:
        """Return the outputs for the image `row` without each patch whose center pixel is deleted."""
        grid = self._grid
        centers = [
            ((np.arange(count) + 0.5) * covered / count).astype(int)
            for count, covered in zip((grid.height, grid.width), grid.extent or self._image_shape, strict=True)
        ]
        is_closed = points.build_mask(np.ravel_multi_index(np.ix_(*centers), self._image_shape).ravel())
        log_gates = np.where(is_closed, CLOSED_LOG_GATE, 0.0)
        return self._request.predict_replaced(np.full(len(log_gates), row), {PATCH_GATES_KEY: log_gates})

    def assemble_result(self, chunks: Iterable[ResultChunk], output_shape: tuple[int, ...]) -> AssembledResult:
        pixel_chunks = (chunk._replace(values=self._spread_over_pixels(chunk)) for chunk in chunks)
        values = stack_dense(pixel_chunks, (self.n_rows, *self._image_shape, *output_shape))
        return AssembledResult(values, self._images.mean(axis=1), None, images=np.moveaxis(self._images, 1, -1))

    def _spread_over_pixels(self, chunk: ResultChunk) -> Array:
        """Convert its values (rows, outputs, features) to (rows, outputs, pixels), preserving their sums."""
        values = chunk.values
        grid = self._grid
        cells = values[..., : grid.cell_count].reshape(*values.shape[:2], grid.height, grid.width)
        spread_values = spread_patches if grid.layer is None else spread_cells
        pixels = spread_values(cells, self._image_shape, grid.extent)
        class_token_values = values[..., grid.cell_count :].sum(axis=-1, keepdims=True)
        return pixels.reshape(*values.shape[:2], -1) + class_token_values / prod(self._image_shape)


def _convert_to_gates(batch: Batch) -> Batch:
    """Convert a batch whose columns are log gates to one whose paths take the gates from 0 to 1."""
    assert isinstance(batch.function, NetworkFunction)
    paths = batch.paths
    outputs = batch.predict()
    endpoint_outputs = np.array([batch.baseline_outputs[:, 0], outputs])
    output_count = batch.function.n_outputs
    function = GateFunction(batch.function, output_count, paths.row_ids, endpoint_outputs, defaults=_PATCH_DEFAULTS)
    cell_count = function.n_inputs
    gate_paths = Paths(np.ones((paths.n_rows, cell_count)), np.zeros((1, cell_count)), paths.weights, paths.row_ids)
    return Batch(
        function, gate_paths, lambda: outputs, batch.baseline_outputs, is_translated=False, diagnose=function.diagnose
    )
