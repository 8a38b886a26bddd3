"""Parses a custom function of a table by calling it on a proxy.

The proxy applies the same effects to the columns' lineage as the parsers of scikit-learn's transformers do.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import sparse

from unifiedig._adapters.sklearn.preprocessing.effects import FunctionEffect, Recoding, TrajectoryKind
from unifiedig._adapters.sklearn.preprocessing.encoders import find_marker
from unifiedig._adapters.sklearn.preprocessing.lineage import Lineage, concatenate_lineages
from unifiedig._adapters.sklearn.preprocessing.numeric import parse_numpy_function
from unifiedig._adapters.sklearn.preprocessing.step_tree import Leaf, concatenate_results, to_step_table
from unifiedig._ir import UnsupportedModelError, to_dense
from unifiedig._ir.functions import scalar_functions
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.columnwise import Columnwise
from unifiedig._ir.functions.elementwise import Elementwise
from unifiedig._ir.functions.mixing import Monomials


def trace_formula(
    function: Callable[[Any], Any], inputs: Lineage, leaf: Leaf, *, allows_poles: bool = False
) -> Lineage | None:
    """Return the lineage of the output of `function`, or None if it uses an operation that `Formula` lacks.

    Division by a column needs `allows_poles`, since only the solver of opaque steps checks each path for a pole.
    """
    try:
        result = function(Formula(inputs, leaf, allows_poles))
        return result._lineage if isinstance(result, Formula) else None
    except Exception:
        return None


class Formula(NDArrayOperatorsMixin):
    """A tracing proxy for a table, with arithmetic and the row-wise methods of arrays and data frames."""

    __pandas_priority__ = 1e6

    def __init__(self, lineage: Lineage, leaf: Leaf, allows_poles: bool) -> None:
        self._base = lineage
        self._leaf = leaf
        self._allows_poles = allows_poles
        #: Assignments are deferred and applied together, so that a loop over the columns does not nest them.
        self._pending_assignments: dict[str, Lineage] = {}

    @property
    def _lineage(self) -> Lineage:
        if self._pending_assignments:
            names = list(self._pending_assignments)
            values = [self._wrap_lineage(lineage) for lineage in self._pending_assignments.values()]
            self._pending_assignments = {}
            self._assign_columns(names, values)
        return self._base

    def _wrap_lineage(self, lineage: Lineage) -> "Formula":
        return Formula(lineage, self._leaf, self._allows_poles)

    @property
    def _column_count(self) -> int:
        return len(self._lineage.columns)

    def _apply_effect(
        self, effect: Recoding | FunctionEffect, compute: Callable[[Any], Any] | None = None
    ) -> "Formula":
        """Apply `effect`. `compute` maps input values to output values, by default with the effect's function."""
        before = self._lineage
        compute = compute or effect.as_function(self._column_count)
        after = before.apply_effect(effect, self._leaf, lambda cache: compute(to_dense(before.get_numbers(cache))))
        keeps_names = len(after.columns) == self._column_count
        return self._wrap_lineage(after.replace_names(before.names if keeps_names else None))

    def _concatenate_columns(self, others: Sequence["Formula"]) -> "Formula":
        parts = [formula._lineage for formula in (self, *others)]
        combined = concatenate_lineages(parts, lambda cache: concatenate_results([cache[part.node] for part in parts]))
        return self._wrap_lineage(combined)

    def _select_columns(self, indices: Any) -> "Formula":
        return self._wrap_lineage(self._lineage.select_columns(np.atleast_1d(indices)))

    # Arithmetic

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Formula":
        if method != "__call__" or options:
            return NotImplemented
        if len(operands) == 1:
            return self._apply_effect(parse_numpy_function(ufunc, self._column_count))
        left, right = operands
        if ufunc is np.subtract:
            return left + -right
        if ufunc is np.divide:
            return left * (right if isinstance(right, Formula) else np.asarray(right, float)) ** -1.0
        if ufunc is np.power:
            return np.exp(np.log(left) * right) if left is not self else self._raise_to_power(float(right))
        other = right if left is self else left
        if isinstance(other, Formula):
            return self._apply_binary_ufunc(ufunc, other)
        constant = np.broadcast_to(np.asarray(other, float), self._column_count)
        if ufunc in (np.maximum, np.minimum):
            return self.clip(constant, None) if ufunc is np.maximum else self.clip(None, constant)
        slope, shift = {np.add: (1.0, constant), np.multiply: (constant, 0.0)}[ufunc]
        return self._apply_effect(Recoding(np.arange(self._column_count), slope, shift))

    def _raise_to_power(self, exponent: float) -> "Formula":
        if exponent < 0 and not self._allows_poles:
            raise UnsupportedModelError("A division by a column may have a pole.")
        trajectory_kind = TrajectoryKind.MONOTONE if exponent > 0 and exponent % 2 else TrajectoryKind.CURVED
        power = Elementwise(scalar_functions.build_power(exponent), self._column_count)
        return self._apply_effect(FunctionEffect(power, trajectory_kind))

    def _apply_binary_ufunc(self, ufunc: Any, other: "Formula") -> "Formula":
        """Add or multiply two tables. A function of one column needs this too, as in ``x * np.log(x)``."""
        if other._column_count != self._column_count or ufunc not in (np.add, np.multiply):
            return NotImplemented
        pairs = sparse.vstack([sparse.eye_array(self._column_count, dtype=int)] * 2)
        operands = self._concatenate_columns([other])
        if ufunc is np.add:
            return operands._apply_effect(FunctionEffect(Affine(pairs), TrajectoryKind.MIXED))
        return operands._apply_effect(FunctionEffect(Monomials(pairs.T), TrajectoryKind.CURVED))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> "Formula":
        if function is np.clip:
            return self.clip(*arguments[1:], **{key.removeprefix("a_"): value for key, value in options.items()})
        if function in (np.hstack, np.column_stack) or (function is np.concatenate and options == {"axis": 1}):
            return arguments[0][0]._concatenate_columns(arguments[0][1:])
        return NotImplemented

    def clip(self, min: Any = None, max: Any = None, *, lower: Any = None, upper: Any = None) -> "Formula":
        low = next(bound for bound in (min, lower, -np.inf) if bound is not None)
        high = next(bound for bound in (max, upper, np.inf) if bound is not None)
        bounds = (np.broadcast_to(np.asarray(bound, float), self._column_count) for bound in (low, high))
        clips = Columnwise(list(map(scalar_functions.build_clip, *bounds)))
        return self._apply_effect(FunctionEffect(clips, TrajectoryKind.MONOTONE))

    # Conversions

    def copy(self, deep: bool = True) -> "Formula":
        return self._wrap_lineage(self._lineage)

    toarray = todense = to_numpy = to_frame = copy
    values = iloc = property(copy)

    def reshape(self, *shape: Any) -> "Formula":
        return self if self._column_count == 1 and shape in [(-1, 1), ((-1, 1),)] else NotImplemented

    def astype(self, dtype: Any) -> "Formula":
        """Cast the columns. A cast to an integer or boolean dtype is treated as binning."""
        if isinstance(dtype, dict):
            result = self.copy()
            for target_dtype in dict.fromkeys(dtype.values()):
                names = [name for name in dtype if dtype[name] == target_dtype]
                result[names] = self[names].astype(target_dtype)
            return result
        if pd.api.types.pandas_dtype(dtype).kind in "iub":
            codes = Recoding(np.arange(self._column_count), 0.0, categorical=True)
            return self._apply_effect(codes, lambda x: pd.DataFrame(x).astype(dtype))
        is_float32 = self._lineage.is_float32 or pd.api.types.pandas_dtype(dtype) == np.float32
        return self._wrap_lineage(replace(self._lineage, is_float32=is_float32))

    def fillna(self, value: Any) -> "Formula":
        if isinstance(value, dict):
            result = self.copy()
            result[list(value)] = self[list(value)]._fill_missing(np.array(list(value.values()), object))
            return result
        return self._fill_missing(value) if np.isscalar(value) else NotImplemented

    def _fill_missing(self, value: Any) -> "Formula":
        """Replace missing values by `value`, which is a scalar or (columns,)."""
        before = self._lineage
        recoding = Recoding(np.arange(self._column_count), find_missing=partial(find_marker, np.nan))

        def fill_values(cache: Any) -> pd.DataFrame:
            frame = pd.DataFrame(to_step_table(cache[before.node]), dtype=object)
            return pd.DataFrame(np.where(frame.isna(), value, frame), frame.index, frame.columns, dtype=object)

        return self._wrap_lineage(before.apply_recoding(recoding, fill_values))

    # Columns

    @property
    def columns(self) -> pd.Index:
        if self._lineage.names is None:
            raise UnsupportedModelError("The columns' names are unknown.")
        return pd.Index(self._lineage.names)

    def __getitem__(self, key: Any) -> "Formula":
        if isinstance(key, tuple) and key[0] == slice(None):
            return self._select_columns(np.arange(self._column_count)[key[1]])
        if isinstance(key, str) and key in self._pending_assignments:
            return self._wrap_lineage(self._pending_assignments[key].replace_names((key,)))
        if isinstance(key, str) and self._base.names:
            return self._wrap_lineage(self._base.select_columns(np.array([self._base.names.index(key)])))
        columns = self.columns
        return self._select_columns([columns.get_loc(name) for name in key])

    def __getattr__(self, name: str) -> "Formula":
        if name.startswith("_") or not (name in self._pending_assignments or name in (self._base.names or ())):
            raise AttributeError(name)
        return self[name]

    def __setitem__(self, key: Any, value: "Formula") -> None:
        if isinstance(key, str) and self._base.names and value._column_count == 1:
            self._pending_assignments[key] = value._lineage
        else:
            self._assign_columns([key] if isinstance(key, str) else list(key), [value])

    def _assign_columns(self, names: list[str], values: Sequence["Formula"]) -> None:
        # An existing column keeps its index.
        indices = {name: index for index, name in enumerate([*self.columns, *names])}
        selected = self._concatenate_columns(values)._select_columns(list(indices.values()))
        self._base = selected._lineage.replace_names(tuple(indices))

    def assign(self, **columns: Any) -> "Formula":
        result = self.copy()
        for name, value in columns.items():
            result[name] = value(result) if callable(value) else value
        return result

    def drop(self, labels: Any = None, *, axis: Any = 0, columns: Any = None, errors: Any = "raise") -> "Formula":
        return self[self.columns.drop(labels if axis in (1, "columns") else columns, errors=errors)]

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise UnsupportedModelError("A formula has no values.")

    __bool__ = __iter__ = __array__
