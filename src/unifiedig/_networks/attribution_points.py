"""Selection of the tensors that are interpolated along a path, and their mapping to input features."""

from collections.abc import Collection, Iterator
from math import prod

import numpy as np

from unifiedig._ir import Array
from unifiedig._networks.arrays import format_input_name
from unifiedig._networks.contract import Key, NoGradientError
from unifiedig._networks.endpoints import NetworkEndpoints
from unifiedig._networks.function import AttributionPoint
from unifiedig._networks.probe import Probe

#: For each input that feeds an attribution point, the flat input index of each of the point's columns, or -1.
Origins = dict[Key, Array]

MIXED_IDS = (
    "An embedding layer's ids do not each come from one entry of {}, so they cannot be attributed to an entry. "
    "Compute the ids outside the model, or pass attribute_after with a layer's name."
)


def find_layer_point(probe: Probe, name: str) -> AttributionPoint:
    if len(probe.single_row.layer_outputs) != 1:
        raise ValueError(
            f"attribute_after={name!r} names a layer that runs {len(probe.single_row.layer_outputs)} times in one "
            "pass; name one that runs once."
        )
    point = probe.find_attribution_point(0)
    if point is None:
        raise ValueError(f"attribute_after={name!r} names a layer whose output has no sample axis; name another.")
    return point


def get_all_input_points(endpoints: NetworkEndpoints) -> dict[AttributionPoint, Origins]:
    """Return one attribution point for each input that has a background, whatever its dtype."""
    shapes = {key: endpoints.rows[key].shape[1:] for key in endpoints.baselines}
    return {AttributionPoint(shape, key): {key: np.arange(prod(shape))} for key, shape in shapes.items()}


def get_float_input_points(endpoints: NetworkEndpoints) -> dict[AttributionPoint, Origins]:
    """Return those of `get_all_input_points` that hold floating-point numbers."""
    return {
        point: keys
        for point, keys in get_all_input_points(endpoints).items()
        if endpoints.rows[point.key].dtype.kind == "f"
    }


def find_input_points(endpoints: NetworkEndpoints) -> dict[AttributionPoint, Origins]:
    """Return the floating-point inputs, then the embedding calls that read an input."""
    float_points = get_float_input_points(endpoints)
    embedded: dict[AttributionPoint, Origins] = {}
    for key in endpoints.baselines if endpoints.network.has_embedding else ():
        for point, positions in _trace_embedding_lookups(endpoints.probe, key, *endpoints.compute_extremes(key)):
            embedded.setdefault(point, {})[key] = positions
    if any((np.array([*origins.values()]) >= 0).sum(axis=0).max() > 1 for origins in embedded.values()):
        raise NoGradientError(MIXED_IDS.format("X"))
    return float_points | embedded


def drop_lookup_only_inputs(
    origins: dict[AttributionPoint, Origins], unused: Collection[Key]
) -> list[AttributionPoint]:
    """Return the attribution points, except floating-point inputs that are only used as embedding ids.

    Other inputs that are unused for the probe row are kept, since other rows may take another branch.
    """
    looked_up = {key for point, keys in origins.items() if point.layer_output_index is not None for key in keys}
    return [
        point
        for point in origins
        if point.layer_output_index is not None or point.key not in looked_up or point.key not in unused
    ]


def require_gradient_or_constant(endpoints: NetworkEndpoints, differentiable_keys: Collection[Key]) -> None:
    """Raise unless the model ignores every input outside `differentiable_keys`, since those get zero attributions."""
    probe = endpoints.probe
    for key in (key for key in endpoints.baselines if key not in differentiable_keys):
        try:
            low, high = (
                probe.network.observe(probe.row | {key: end[None]}).outputs for end in endpoints.compute_extremes(key)
            )
        except Exception as error:
            raise ValueError(
                f"The model failed on values between {format_input_name('X', key)} and its background: {error}. If "
                f"they are ids, pass ids that the model knows.{format_hold_hint(key)}"
            ) from error
        if endpoints.rows[key].dtype.kind != "f" or not np.array_equal(low, high, equal_nan=True):
            raise NoGradientError(
                f"The model's output depends on {format_input_name('X', key)}, but neither through a gradient nor "
                "through an embedding layer. Name a layer behind it with attribute_after, or pass "
                f"fallback='black_box'.{format_hold_hint(key)}"
            )


def format_hold_hint(key: Key) -> str:
    container = "a dict" if isinstance(key, str) else "a tuple"
    hint = f" To hold it at each row's value, pass None as its background, in {container} like X."
    return "" if key is None else hint


def _trace_embedding_lookups(
    probe: Probe, key: Key, low: Array, high: Array
) -> Iterator[tuple[AttributionPoint, Array]]:
    """Yield each embedding call that reads the input `key`, with the input index of each of its columns.

    Across trial passes, each element takes the value `low` or `high` according to the bits of its index. The ids that a
    layer receives thus encode their source index, however the model slices, shifts or casts them.
    """
    varied = np.flatnonzero(low != high)
    if not len(varied):
        return
    powers_of_two = 1 << np.arange((len(varied) - 1).bit_length())
    bits = np.ones((1 + len(powers_of_two), low.size), bool)
    bits[1:, varied] = np.arange(len(varied)) & powers_of_two[:, None]
    trials = np.where(np.concatenate([bits, ~bits]).reshape(-1, *low.shape), high, low)
    for point, ids in _record_embedding_ids(probe, key, trials).items():
        direct, inverse = np.split(ids, 2)
        is_varying = direct[0] != inverse[0]
        decoded_bits = direct[1:] == direct[0]
        decoded_index = np.where(is_varying, powers_of_two @ decoded_bits, 0)
        expected = np.where([decoded_bits, ~decoded_bits], direct[0], inverse[0])
        if not np.array_equal([direct[1:], inverse[1:]], expected) or decoded_index.max() >= len(varied):
            if not _are_position_ids(ids, trials.reshape(len(trials), -1)):
                raise NoGradientError(MIXED_IDS.format(format_input_name("X", key)))
            # A token's position id depends on whether it is padding, so its embedding moves with the token's.
            yield point, np.where(low != high, np.arange(low.size), -1).repeat(prod(point.shape) // low.size)
        elif is_varying.any():
            yield (point, np.where(is_varying, varied[decoded_index], -1).repeat(prod(point.shape) // len(is_varying)))


def _are_position_ids(ids: Array, trials: Array) -> bool:
    """Return whether `ids` are position ids that count the tokens in `trials`, starting after the padding id."""
    padding = ids.min()
    is_token = trials != padding
    return np.array_equal(ids, padding + is_token * is_token.cumsum(axis=1))


def _record_embedding_ids(probe: Probe, key: Key, trials: Array) -> dict[AttributionPoint, Array]:
    """Return the ids, of shape (trials, ids), of each embedding call that has a sample axis."""
    count = len(probe.single_row.layer_outputs)
    attribution_points = {index: point for index in range(count) if (point := probe.find_attribution_point(index))}
    try:
        recorded = [
            probe.network.record_layer_outputs(probe.row | {key: trial[None]}, count)
            for trial in trials
            if attribution_points
        ]
        return {
            point: np.concatenate(
                [point.flatten(np.asarray(layer_outputs[index].indices)[..., None], 1) for layer_outputs in recorded]
            )
            for index, point in attribution_points.items()
        }
    except Exception:  # These are not ids, since the model does not run on a mix of their values.
        return {}
