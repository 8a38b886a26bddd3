"""The public result class."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from unifiedig._archive import FilePath
from unifiedig._explanation.arithmetic import add_records, compute_contrast, scale_record
from unifiedig._explanation.concatenation import concatenate_records
from unifiedig._explanation.construction import build_record
from unifiedig._explanation.frame import build_frame
from unifiedig._explanation.importance import compute_importance
from unifiedig._explanation.indexing import resolve_row_key
from unifiedig._explanation.json_format import build_dict
from unifiedig._explanation.notebook import render_html
from unifiedig._explanation.plots import to_shap
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._explanation.storage import load_record, save_record
from unifiedig._explanation.summaries import find_top_features
from unifiedig._explanation.text_units import TEXT_UNITS, TextUnit
from unifiedig._ir import Array


class Explanation:
    """Attributions for the rows of X: `base_values` plus the sum of `values` over the features is the output.

    An explainer returns these immutable objects. The constructor builds one from stored arrays or frames, and matches
    pandas objects by their row and column labels.

    Parameters
    ----------
    values : array or DataFrame of shape (n_samples, *features) or (n_samples, *features, *outputs)
    base_values : float, array, Series or DataFrame of shape (n_samples,) or (n_samples, *outputs)
        With several `output_names`, it may also have shape (n_outputs,).
    data : array or DataFrame of shape (n_samples, *features), optional
        The feature values. They are NaN by default.
    feature_names : sequence of str, optional
        By default, the column names of `values` or `data`.
    output_names : sequence of str, optional
        One for each output.
    output_scale : str, optional
        The quantity that `values` explains; "unknown" by default. Only explanations with known, equal scales can be
        added, subtracted or concatenated.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    >>> from unifiedig import Explainer
    >>> X, y = load_iris(return_X_y=True)
    >>> explanation = Explainer(LinearDiscriminantAnalysis().fit(X, y), X)(X[:5])
    >>> explanation.values.shape, explanation.contrast(0, 2)[:2].values.shape
    ((5, 4, 3), (2, 4))
    """

    _record: ExplanationRecord
    #: Makes NumPy scalars defer to `__rmul__` instead of converting the explanation to an array.
    __array_ufunc__ = None

    def __init__(
        self,
        *,
        values: ArrayLike,
        base_values: ArrayLike,
        data: ArrayLike | None = None,
        feature_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        output_scale: str | None = None,
    ) -> None:
        vars(self)["_record"] = build_record(values, base_values, data, feature_names, output_names, output_scale)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Cannot set {name!r}: an Explanation is immutable. Construct a new one instead.")

    @property
    def values(self) -> Any:
        """The attributions, of shape (n_samples, *features) or (n_samples, *features, *outputs).

        They are sparse for sparse input, a tuple or dict for several inputs, and one array for each row for texts.
        """
        return self._record.layout.to_public(self._record.layout.values)

    @property
    def base_values(self) -> Array:
        """The weighted mean output over the background, of shape (n_samples,) or (n_samples, *outputs)."""
        return self._record.base_values

    @cached_property
    def data(self) -> Any:
        """A copy of the feature values that were explained, of shape (n_samples, *features)."""
        return self._record.layout.get_public_data()

    @property
    def feature_names(self) -> Any:
        """A list of strings, one list for each row for texts, or None if the features have no names."""
        return self._record.layout.to_public(self._record.layout.feature_names)

    @property
    def output_names(self) -> list[Any]:
        """A name for each flattened output. With per-row targets, a name (or a list of tokens) for each row."""
        return self._record.output_names

    @property
    def completeness_error(self) -> Array:
        """The model's output minus the base value and the sum of the attributions, shaped like `base_values`."""
        return self._record.completeness_error

    @property
    def max_abs_completeness_error(self) -> float:
        """The largest absolute value in `completeness_error`."""
        errors = self.completeness_error
        if self._record.is_per_token:
            errors = np.concatenate([np.empty(0), *errors])
        return float(np.abs(errors).max(initial=0.0))

    @property
    def integration_error(self) -> Array:
        """The estimated relative L1 error of each row's values, of shape (n_samples,); zero for exact methods."""
        return self._record.integration_error

    @property
    def background_error(self) -> float | None:
        """The estimated relative L1 error from using `n_baselines` rows instead of the whole background, or None."""
        return self._record.background_error

    @property
    def standard_error(self) -> Any:
        """The standard error of `values` over random backgrounds of this size; None unless it was requested."""
        return self._record.layout.standard_error

    @property
    def output_scale(self) -> str:
        """One of "prediction", "margin", "centered_score", "probability", "log_probability", "loss" and "unknown"."""
        return self._record.output_scale

    @property
    def method(self) -> str:
        """The algorithms that computed the values."""
        return self._record.method

    @property
    def attribute_after(self) -> str | None:
        """The pipeline step or network layer whose outputs are the features, or None."""
        return self._record.attribute_after

    @property
    def held(self) -> list[str]:
        """The names of the network inputs that were held fixed at each row's value."""
        return list(self._record.held_inputs)

    def __len__(self) -> int:
        return self._record.row_count

    def __iter__(self) -> Iterator["Explanation"]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, rows: Any) -> "Explanation":
        """Select rows, and keep the sample axis.

        An integer, slice, list or array selects by position. A boolean Series is matched by its index, and a
        `pandas.Index` selects by label.
        """
        return wrap_record(self._record.take_rows(resolve_row_key(self._record, rows)))

    def __repr__(self) -> str:
        return (
            f"Explanation(shape={self._record.layout.shape}, output_scale={self.output_scale!r}, "
            f"method={self.method!r}, max_abs_completeness_error={self.max_abs_completeness_error:.2g})"
        )

    def _repr_html_(self) -> str:
        return render_html(self._record)

    def __add__(self, other: "Explanation") -> "Explanation":
        if not isinstance(other, Explanation):
            return NotImplemented
        return wrap_record(add_records(self._record, other._record))

    def __sub__(self, other: "Explanation") -> "Explanation":
        if not isinstance(other, Explanation):
            return NotImplemented
        return wrap_record(add_records(self._record, other._record, subtract=True))

    def __mul__(self, factor: float) -> "Explanation":
        return wrap_record(scale_record(self._record, float(factor))) if isinstance(factor, Real) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Explanation":
        return self * (1 / divisor) if isinstance(divisor, Real) else NotImplemented

    def __neg__(self) -> "Explanation":
        return self * -1

    def contrast(self, first: Any, second: Any) -> "Explanation":
        """Explain output `first` minus output `second`, from the values already computed.

        Parameters
        ----------
        first, second : label, int or tuple
            An integer is a class label if the labels are integers, and a position otherwise. A tuple is an index into
            an output with several axes.
        """
        return wrap_record(compute_contrast(self._record, first, second))

    def importance(self, weights: ArrayLike | None = None, by: ArrayLike | None = None) -> pd.Series | pd.DataFrame:
        """Compute each feature's mean absolute attribution, largest first. Several outputs have one column each.

        Parameters
        ----------
        weights : array or Series of shape (n_samples,), optional
            Nonnegative row weights for the mean. A Series is matched by its index, here and in `by`.
        by : array or Series of shape (n_samples,), optional
            Each row's cohort. The result has a column for each cohort, or for each pair of cohort and output.
        """
        return compute_importance(self._record, weights, by)

    def top(self, k: int, by: Literal["size", "increase", "decrease"] = "size") -> pd.DataFrame:
        """List the top features of each row.

        Parameters
        ----------
        k : int
            The maximum number of features for each row and output.
        by : {"size", "increase", "decrease"}, default "size"
            Rank all attributions by absolute value, only the positive ones, or only the negative ones. With the last
            two, a row may have fewer than `k` features, or none.

        Returns
        -------
        DataFrame
            The columns ``rank``, ``feature``, ``data`` and ``attribution``, and with several outputs ``output``, on
            X's index. ``data`` holds strings unless all features are numeric.
        """
        return find_top_features(self._record, k, by)

    def group(self, groups: Mapping[str, Sequence[str | int]] | TextUnit | ArrayLike) -> "Explanation":
        """Sum the attributions of groups of features.

        Parameters
        ----------
        groups : dict, array of int or {"words", "sentences", "messages", "spans"}
            From each group's name to the names or positions of its features. A group takes the position of its first
            member, and other features are unchanged.

            An integer array of the features' shape, such as superpixels, gives one value for each distinct label, in
            ascending order. `data` then has each region's mean.

            For texts, ``"words"`` merges subword tokens. ``"sentences"``, ``"messages"`` (of a chat, or the two texts
            of a pair) and ``"spans"`` (those passed to the explainer, in that order) give one value for each unit, with
            its text in `data` and its offsets in `to_frame`.
        """
        if isinstance(groups, Mapping):
            layout = self._record.layout.group_features(groups)
        elif isinstance(groups, str) and groups in TEXT_UNITS:
            unit = cast("TextUnit", groups)
            layout = self._record.layout.group_tokens(unit, has_remainder=self._record.attribute_after is not None)
        elif isinstance(groups, list) or hasattr(groups, "__array__"):
            layout = self._record.layout.group_regions(groups)
        else:
            raise TypeError(
                f"groups is {groups!r}; expected a dict from each group's name to a list of features, an array of "
                "integer labels, or 'words', 'sentences', 'messages' or 'spans'."
            )
        return wrap_record(replace(self._record, layout=layout))

    def to_shap(self, *, image: bool | None = None) -> Any:
        """Convert to a `shap.Explanation` for SHAP's plots. Slice a multiclass one by class first: ``s[:, :, k]``.

        Parameters
        ----------
        image : bool, optional
            Whether the rows are images, which SHAP requires with the channel axis last. By default they are if they
            have three axes with 1, 3 or 4 channels first or last. A grayscale image without a channel axis needs True.
        """
        return to_shap(self._record, image)

    def to_frame(self, *, data: bool = True) -> pd.DataFrame:
        """Convert to a DataFrame with X's index.

        The columns are the attributions under the feature names, then ``base_value`` and ``completeness_error``. With
        several outputs, each of these occurs once for each output, as ``name[output]``.

        Text and sparse results have one row for each token or stored value instead. A token is ``text[start:end]``,
        where ``segment`` is the index of the text in a pair or chat, or -1 for a special token.

        Parameters
        ----------
        data : bool, default True
            Whether to append the feature values, as ``data[name]``.
        """
        return build_frame(self._record, include_data=data)

    def to_dict(self) -> dict[str, Any]:
        """Convert to plain Python values that ``json.dumps(..., allow_nan=False)`` accepts.

        The keys are ``output_scale``, ``feature_names``, ``output_names``, ``base_values``, ``values`` and ``data``.
        Arrays become nested lists, and a sparse array becomes a dict of ``shape``, ``coords`` and ``data``. A missing
        value becomes None, an infinity "Infinity" or "-Infinity", and a date an ISO 8601 string.
        """
        return build_dict(self._record)

    def save(self, path: FilePath) -> None:
        """Write the whole explanation to the file `path`, for `load_explanation`. A failure leaves an old file intact.

        Raises
        ------
        TypeError
            If the data or labels contain objects that cannot be stored without pickling.
        """
        save_record(self._record, path)


def load_explanation(path: FilePath) -> Explanation:
    """Read the file that `Explanation.save` wrote to `path`. No code from the file is run.

    Raises
    ------
    ValueError
        If the file is truncated, damaged, of another format or from a later version.
    """
    return wrap_record(load_record(path))


def concat(explanations: Iterable[Explanation]) -> Explanation:
    """Join the rows of `explanations`, such as those of cross-validation folds.

    Features and outputs are matched by name and take the order of the first explanation. The scales must be equal.
    The result has standard errors if all explanations have them, and their largest `background_error`.
    """
    records = []
    for explanation in explanations:
        if not isinstance(explanation, Explanation):
            raise TypeError(f"explanations contains a {type(explanation).__name__}; expected only Explanation objects.")
        records.append(explanation._record)
    if not records:
        raise ValueError("explanations is empty; expected at least one Explanation.")
    return wrap_record(concatenate_records(records))


def wrap_record(record: ExplanationRecord) -> Explanation:
    """Create an `Explanation` from `record`, without validation or copying."""
    explanation = Explanation.__new__(Explanation)
    vars(explanation)["_record"] = record
    return explanation


def unwrap_explanation(explanation: Explanation) -> ExplanationRecord:
    """Return the record behind `explanation`."""
    return explanation._record
