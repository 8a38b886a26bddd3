"""The result of `Explainer.compute_interactions`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._archive import FilePath, read_archive, write_archive
from unifiedig._explanation.indexing import resolve_row_key
from unifiedig._explanation.layouts import DenseLayout, MultiInputLayout, SparseLayout
from unifiedig._explanation.plots import to_shap
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._explanation.result import Explanation, wrap_record
from unifiedig._explanation.storage import build_dataclass, decode_record, encode_record
from unifiedig._ir import Array, format_names, iter_chunks
from unifiedig._ir.memory import compute_batch_size, require_memory

_KIND = "interactions"
_SIZE_HINT = "Use selected_values, which has only the columns in features, or select fewer rows."


@dataclass(frozen=True, eq=False, kw_only=True)
class InteractionRecord:
    """The data behind `Interactions`. The field names are part of the file format."""

    explanation: ExplanationRecord
    #: The indices of the features that were held, in the order of the `features` argument.
    held_features: Array
    #: (rows, features, held features, *outputs), with zero where a feature meets itself.
    off_diagonal: Array
    integration_error: Array  # (rows,)
    background_error: float | None = None
    method: str

    def compute_diagonal(self) -> Array:
        """Return what remains of each attribution after its interactions, of shape (rows, features, *outputs)."""
        return _to_table_layout(self.explanation).values - self.off_diagonal.sum(axis=2)

    def compute_row_norms(self) -> Array:
        """Return the L1 norm of each row's matrix."""
        off_diagonal_norms = np.array([np.abs(row).sum() for row in self.off_diagonal])
        return off_diagonal_norms + np.abs(self.compute_diagonal()).reshape(len(off_diagonal_norms), -1).sum(axis=1)


class Interactions:
    """Each attribution, divided into one part for each other feature and a remainder.

    `Explainer.compute_interactions` and `load_interactions` return these objects.

    Examples
    --------
    >>> import numpy as np
    >>> from unifiedig import Explainer
    >>> explainer = Explainer(lambda X: X[:, 0] + X[:, 0] * X[:, 1], np.zeros((1, 2)), fallback="black_box")
    >>> explainer.compute_interactions(np.array([[2.0, 3.0]])).values.round(6)
    array([[[2., 3.],
            [3., 0.]]])
    """

    def __init__(self, record: InteractionRecord) -> None:
        self._record = record

    @cached_property
    def values(self) -> Array:
        """The matrices, of shape (n_samples, n_features, n_features, *outputs).

        Off the diagonal, ``values[r, i, j]`` is the part of feature i's attribution that disappears when feature j
        stays at each baseline's value, or 0 if j is not in `features`. ``values.sum(axis=2)`` equals the attributions.
        """
        record = self._record
        row_count, feature_count, _, *output_shape = record.off_diagonal.shape
        shape = row_count, feature_count, feature_count, *output_shape
        require_memory(prod(shape), _SIZE_HINT)
        values = np.zeros(shape)
        values[:, :, record.held_features] = record.off_diagonal
        values[:, np.arange(feature_count), np.arange(feature_count)] = record.compute_diagonal()
        return values

    @cached_property
    def selected_values(self) -> Array:
        """The columns of `values` that `features` names, in that order, computed without allocating `values`."""
        held = self._record.held_features
        values = self._record.off_diagonal.copy()
        values[:, held, np.arange(len(held))] = self._record.compute_diagonal()[:, held]
        return values

    @property
    def explanation(self) -> Explanation:
        """The attributions that `values` divides, with their base values, data, names and errors."""
        return wrap_record(self._record.explanation)

    @property
    def feature_names(self) -> list[str]:
        """A name for each feature. Features without names are called ``x0``, ``x1`` and so on."""
        return _to_table_layout(self._record.explanation).get_flat_names()

    @property
    def integration_error(self) -> Array:
        """The estimated relative L1 error of each row's matrix, of shape (n_samples,); zero for exact methods."""
        return self._record.integration_error

    @property
    def background_error(self) -> float | None:
        """The estimated relative L1 error of the off-diagonal entries from using `n_baselines` rows, or None."""
        return self._record.background_error

    @property
    def method(self) -> str:
        """The algorithms that computed the values."""
        return self._record.method

    def __len__(self) -> int:
        return self._record.explanation.row_count

    def __getitem__(self, rows: Any) -> "Interactions":
        """Select rows, as in `Explanation`."""
        record = self._record
        indices = resolve_row_key(record.explanation, rows)
        selected = replace(
            record,
            explanation=record.explanation.take_rows(indices),
            off_diagonal=record.off_diagonal[indices],
            integration_error=record.integration_error[indices],
        )
        return Interactions(selected)

    def __repr__(self) -> str:
        row_count, feature_count, _, *output_shape = self._record.off_diagonal.shape
        return (
            f"Interactions(shape={(row_count, feature_count, feature_count, *output_shape)}, "
            f"output_scale={self._record.explanation.output_scale!r}, method={self.method!r})"
        )

    def importance(self) -> pd.Series | pd.DataFrame:
        """Rank pairs by the mean of ``abs(values[:, i, j] + values[:, j, i])``, largest first.

        The index has each pair that includes one of `features`. Several outputs have one column each.
        """
        record = self._record
        record.explanation.check_not_empty("importance")
        held = record.held_features
        values = record.off_diagonal.reshape(*record.off_diagonal.shape[:3], -1)
        sums = np.zeros(values.shape[1:])
        for rows in iter_chunks(len(values), compute_batch_size(sums.size)):
            terms = values[rows].copy()
            terms[:, held] += values[rows, held].swapaxes(1, 2)
            sums += np.abs(terms).sum(axis=0)

        # A pair of two held features occurs twice.
        features = np.arange(values.shape[1])[:, None]
        first, held_index = np.nonzero((features < held) | ~np.isin(features, held))
        means = sums[first, held_index] / len(values)
        order = np.argsort(-means.sum(axis=1), kind="stable")
        pairs = np.sort([first, held[held_index]], axis=0)[:, order]
        names = np.array(self.feature_names, object)
        index = pd.MultiIndex.from_arrays(list(names[pairs]), names=["first", "second"])
        if record.off_diagonal.shape[3:]:
            return pd.DataFrame(means[order], index, record.explanation.output_names)
        return pd.Series(means[order, 0], index, name="importance")

    def to_shap(self) -> Any:
        """Convert the symmetric part of `values` to a `shap.Explanation`, for SHAP's interaction plots."""
        explanation = self._record.explanation
        if explanation.layout.output_shape:
            raise ValueError(
                f"SHAP's interaction plots draw one output, but this result has {len(explanation.output_names)}. "
                "Pass target to compute_interactions."
            )
        attributions = to_shap(replace(explanation, layout=_to_table_layout(explanation)), image=False)
        return type(attributions)(
            values=(self.values + self.values.swapaxes(1, 2)) / 2,
            base_values=attributions.base_values,
            data=attributions.data,
            display_data=attributions.display_data,
            feature_names=attributions.feature_names,
        )

    def save(self, path: FilePath) -> None:
        """Write the whole result to the file `path`, for `load_interactions`. A failure leaves an old file intact."""
        write_archive(path, _KIND, vars(self._record) | {"explanation": encode_record(self._record.explanation)})


def load_interactions(path: FilePath) -> Interactions:
    """Read the file that `Interactions.save` wrote to `path`. No code from the file is run.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, of another format or from a later version.
    """
    return Interactions(read_archive(path, _KIND, _decode_interactions))


def _decode_interactions(content: dict[str, Any]) -> InteractionRecord:
    explanation = decode_record(content["explanation"])
    record: InteractionRecord = build_dataclass(InteractionRecord, content | {"explanation": explanation})
    row_count, feature_count, *output_shape = _to_table_layout(explanation).values.shape
    expected = row_count, feature_count, len(record.held_features), *output_shape
    if record.off_diagonal.shape != expected:
        raise ValueError(f"its interactions have shape {record.off_diagonal.shape}; expected {expected}")
    return record


def _to_table_layout(explanation: ExplanationRecord) -> DenseLayout:
    """Return the layout of `explanation` as a dense one with a single feature axis."""
    layout = explanation.layout
    if isinstance(layout, SparseLayout | MultiInputLayout):
        return layout.to_dense()
    assert isinstance(layout, DenseLayout)
    if len(layout.feature_shape) == 1:
        return layout
    names = layout.get_flat_names()
    values = layout.values.reshape(len(layout.values), len(names), *layout.output_shape)
    return DenseLayout(values, layout.flatten_data(), names, layout.output_shape)


def list_features(features: Any) -> list[Any] | None:
    """Validate the type of the `features` argument, and return it as a list; None stays None."""
    if features is None:
        return None
    is_collection = isinstance(features, Iterable) and not isinstance(features, str | Mapping)
    entries = list(features) if is_collection else [features]
    if not entries:
        raise ValueError("features is empty; list at least one feature, or omit it to use all.")
    return entries


def find_feature_indices(features: list[Any] | None, explanation: ExplanationRecord) -> Array:
    """Return the index of each of `features`, which are names or positions; all indices if it is None."""
    names = _to_table_layout(explanation.take_rows(np.arange(1))).get_flat_names()
    if features is None:
        return np.arange(len(names))
    index_by_name = {name: index for index, name in enumerate(names)}

    def find_index(feature: Any) -> int:
        if str(feature) in index_by_name:
            return index_by_name[str(feature)]
        if isinstance(feature, Integral) and not isinstance(feature, bool) and 0 <= int(feature) < len(names):
            return int(feature)
        raise ValueError(
            f"features lists {feature!r}, which is not a feature. Use a position from 0 to {len(names) - 1} or one of "
            f"{format_names(names)}."
        )

    indices = np.array([find_index(feature) for feature in features])
    counts = np.bincount(indices)
    if counts.max() > 1:
        raise ValueError(f"features lists {names[counts.argmax()]!r} more than once; list each feature once.")
    return indices
