"""The explainer's options and their constraints."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

#: One or several codes for all columns, or a mapping from a column's name or position to its codes.
type MissingValues = float | Sequence[float] | Mapping[Any, float | Sequence[float]]


@dataclass(frozen=True)
class Options:
    """The validated keyword options of `Explainer`, which documents them."""

    output_scale: Literal["auto", "probability", "log_probability", "margin"] = "auto"
    paired: bool = False
    n_baselines: int | None = None
    standard_error: bool = False
    n_steps: int | None = None
    completeness_atol: float | None = None
    completeness_rtol: float | None = None
    check_completeness: bool = True
    on_incomplete: Literal["warn", "raise"] = "warn"
    fallback: Literal["black_box", "finite_difference", "tree_numeric"] | None = None
    finite_difference_step: float = 1e-5
    finite_difference_batch_size: int = 8192
    tree_grid_size: int = 1024
    tree_max_refine: int = 4
    probability_floor: float | None = None
    feature_names: Sequence[str] | None = None
    categorical_features: Literal["all"] | Sequence[str | int] | None = None
    missing_values: MissingValues | None = None
    attribute_after: str | None = None
    output_kind: Literal["auto", "regression", "classification", "multilabel"] = "auto"
    gradient_batch_size: int | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    n_jobs: int | None = None
    progress: bool | None = None
    #: Set by `LossExplainer`.
    loss: str | None = None
    #: False for the pilot runs of baseline selection, whose integration error is not used.
    estimates_error: bool = True

    @property
    def resolved_output_kind(self) -> str:
        """`output_kind`, or the kind that `loss` implies if it is "auto"."""
        implied = {"squared_error": "regression", "log_loss": "classification"}
        return implied[self.loss] if self.loss and self.output_kind == "auto" else self.output_kind

    @property
    def needs_probabilities(self) -> bool:
        """Whether the explained output depends on a classifier's `predict_proba`, and not only on its scores."""
        return self.loss == "log_loss" or self.explains_probability

    @property
    def explains_probability(self) -> bool:
        """Whether the explained output is a probability or a log probability."""
        return self.output_scale in ("probability", "log_probability")

    @property
    def switches_all_features(self) -> bool:
        """Whether every feature switches at the midpoint, which gives interventional Shapley values."""
        return self.categorical_features == "all"

    @property
    def switch_option_name(self) -> str | None:
        """The option, if any, that makes the features of a smooth model switch at the midpoint too."""
        if self.switches_all_features:
            return "categorical_features='all'"
        return None if self.missing_values is None else "missing_values"

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing_values", _copy_codes(self.missing_values))
        if isinstance(self.categorical_features, Iterable) and not isinstance(self.categorical_features, str):
            object.__setattr__(self, "categorical_features", tuple(self.categorical_features))
        if isinstance(self.feature_names, Iterable) and not isinstance(self.feature_names, str | Set):
            object.__setattr__(self, "feature_names", tuple(self.feature_names))
        for name, (expected, is_valid) in _CONSTRAINTS.items():
            value = getattr(self, name)
            if not (value is None and getattr(Options, name) is None) and not is_valid(value):
                raise ValueError(f"{name} must be {expected}, but got {value!r}.")
        if len(enabled := [name for name in _BACKGROUND_OPTIONS if getattr(self, name)]) > 1:
            raise ValueError(
                f"{' and '.join(enabled)} exclude each other: paired or selected baselines are not a random "
                "sample, and paired baselines cannot be selected for all rows at once. Omit one option."
            )
        if self.missing_values is not None and self.attribute_after is not None:
            raise ValueError(
                f"missing_values declares codes in the columns of X, but attribute_after={self.attribute_after!r} "
                "explains other columns. Omit one option."
            )
        if self.loss and self.output_scale != "auto":
            raise ValueError("A LossExplainer explains the loss, so it has no output_scale; omit that option.")


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_name_tuple(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(name, str) for name in value) and len(set(value)) == len(value)


def _copy_codes(value: Any) -> Any:
    """Return a copy of `missing_values` in built-in types, which later changes to the user's object do not affect."""
    if isinstance(value, Mapping):
        return {_copy_codes(feature): _copy_codes(codes) for feature, codes in value.items()}
    if isinstance(value, np.generic):
        value = value.item()
    return tuple(map(_copy_codes, value)) if isinstance(value, list | tuple | set) else value


def _is_column_key(value: object) -> bool:
    return isinstance(value, str) or _is_integer(value)


def _are_codes(value: object) -> bool:
    return all(map(_is_finite_number, value if isinstance(value, tuple) else [value]))


def _is_missing_values(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_column_key, value)) and all(map(_are_codes, value.values()))
    return _are_codes(value)


_Constraint = tuple[str, Callable[[Any], bool]]


def _make_choice_constraint(*choices: str) -> _Constraint:
    return " or ".join(map(repr, choices)), lambda value: isinstance(value, str) and value in choices


def _make_range_constraint(minimum: int, maximum: int) -> _Constraint:
    return f"an integer from {minimum} to {maximum:,}", lambda value: _is_integer(value) and minimum <= value <= maximum


#: Computing Gauss-Legendre nodes takes time quadratic in their number: seconds at this limit.
_MAX_STEPS = 20_000
_MAX_GRID_SIZE = 1 << 20
#: Further bisections of a unit interval are below the resolution of float64.
_MAX_REFINEMENTS = 52
_BOOLEAN: _Constraint = ("True or False", lambda value: isinstance(value, bool | np.bool_))
_POSITIVE_INTEGER: _Constraint = ("a positive integer", lambda value: _is_integer(value) and value > 0)
_TOLERANCE: _Constraint = ("a finite number, zero or more", lambda value: _is_finite_number(value) and value >= 0)
_BACKGROUND_OPTIONS = ("paired", "n_baselines", "standard_error")
_CONSTRAINTS: dict[str, _Constraint] = {
    "output_scale": _make_choice_constraint("auto", "probability", "log_probability", "margin"),
    "paired": _BOOLEAN,
    "n_baselines": _POSITIVE_INTEGER,
    "standard_error": _BOOLEAN,
    "n_steps": _make_range_constraint(1, _MAX_STEPS),
    "completeness_atol": _TOLERANCE,
    "completeness_rtol": _TOLERANCE,
    "check_completeness": _BOOLEAN,
    "on_incomplete": _make_choice_constraint("warn", "raise"),
    "fallback": _make_choice_constraint("black_box", "finite_difference", "tree_numeric"),
    "finite_difference_step": ("a positive number", lambda value: _is_finite_number(value) and value > 0),
    "finite_difference_batch_size": _POSITIVE_INTEGER,
    "tree_grid_size": _make_range_constraint(1, _MAX_GRID_SIZE),
    "tree_max_refine": _make_range_constraint(0, _MAX_REFINEMENTS),
    "probability_floor": ("a number between 0 and 0.5, such as 1e-6", lambda v: _is_finite_number(v) and 0 < v < 0.5),
    "feature_names": ("a list of distinct strings", _is_name_tuple),
    "categorical_features": (
        "a list of column names or positions, or 'all'",
        lambda value: value == "all" or (isinstance(value, tuple) and all(map(_is_column_key, value))),
    ),
    "missing_values": (
        "a finite number, a list of them, or a dict from column names or positions to either (NaN needs no option)",
        _is_missing_values,
    ),
    "attribute_after": ("the name of a step or layer", lambda value: isinstance(value, str)),
    "output_kind": _make_choice_constraint("auto", "regression", "classification", "multilabel"),
    "gradient_batch_size": _POSITIVE_INTEGER,
    "device": _make_choice_constraint("cpu", "cuda"),
    "n_jobs": ("a positive integer, or -1 for all cores", lambda v: _is_integer(v) and (v > 0 or v == -1)),
    "progress": _BOOLEAN,
}
