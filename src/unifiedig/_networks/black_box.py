"""A network as a function that is only called, for ``fallback="black_box"``."""

from math import prod

import numpy as np

from unifiedig._ir import Array
from unifiedig._networks.contract import Inputs
from unifiedig._networks.function import AttributionPoint, NetworkFunction, build_pass_arguments
from unifiedig._solvers.opaque.coordinate_paths.function import BlackBox


def build_input_black_box(function: NetworkFunction, rows: Inputs, points: list[AttributionPoint]) -> BlackBox:
    """Return the user's plain call as a function of the inputs that `points` name.

    `rows` holds every input for all rows of X; the other inputs keep those values. Integer and boolean inputs are
    categorical, so they switch at the midpoint of a path.
    """
    moving = [point.key for point in points]

    def predict(x: Array, row_ids: Array | None = None) -> Array:
        row_ids = np.zeros(len(x), int) if row_ids is None else row_ids
        held = {key: None if key in moving else part[row_ids] for key, part in rows.items()}
        inputs, _, _ = build_pass_arguments(points, held, x)
        return function.predict({key: part.astype(rows[key].dtype, copy=False) for key, part in inputs.items()})

    categorical = np.concatenate([np.full(prod(point.shape), rows[point.key].dtype.kind != "f") for point in points])
    return BlackBox(predict, len(categorical), function.n_outputs, categorical, None)


def build_layer_black_box(function: NetworkFunction) -> BlackBox:
    """Return `function`, whose attribution point is the output of a layer, without its gradient."""
    return BlackBox(function, function.n_inputs, function.n_outputs, np.zeros(function.n_inputs, bool), None)
