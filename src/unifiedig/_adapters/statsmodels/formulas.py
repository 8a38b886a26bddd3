"""Builds a formula's design matrix from the input columns, with patsy or formulaic."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import statsmodels.base.model

from unifiedig._inputs.columns import apply_column_names, to_float_column
from unifiedig._inputs.compose import OpaqueSteps
from unifiedig._inputs.steps.opaque import prepend_opaque_steps
from unifiedig._inputs.steps.row_independence import RowIndependenceCheck
from unifiedig._ir import Array, Encoding, Table, TableModel, format_names
from unifiedig._ir.arrays import sample_indices

#: Training rows whose design is computed together, to detect terms that depend on other rows.
_SAMPLE_ROW_COUNT = 64
_ROW_TOLERANCE = 1e-6
_DEPENDENCE_HINT = "Use center(x) or standardize(x), or compute the column before fitting."


def get_specification(model: Any) -> Any:
    """Return the specification of the design matrix; None for a model without a formula."""
    return getattr(model.data, "model_spec", None)


class _DesignTerm(NamedTuple):
    columns: slice
    #: The user's columns that it reads.
    input_columns: frozenset[str]
    #: The term is one column, or the coding of one categorical column, and so is linear along a path.
    is_linear_term: bool
    is_categorical: bool


class DesignFormula:
    """A model's formula. Columns that it does not use may contain anything and get zero attribution."""

    def __init__(self, model: Any, names: tuple[str, ...] | None) -> None:
        self._spec = get_specification(model)
        self._is_patsy = hasattr(self._spec, "factor_infos")
        frame = getattr(model.data, "frame", None)
        self._training_frame = frame if isinstance(frame, pd.DataFrame) else None
        self._fitted_dtypes = dict(frame.dtypes) if isinstance(frame, pd.DataFrame) else {}
        self._terms = list(self._read_terms({*self._fitted_dtypes, *(names or ())}))
        self._used_columns = sorted(set().union(*(term.input_columns for term in self._terms)))
        if names is None or set(self._used_columns) - set(names):
            raise ValueError(
                f"The formula reads the columns {format_names(self._used_columns)} by name; pass a background and "
                "X that are frames with all of them."
            )
        self._names = names
        if self._is_patsy:
            self._fitted_dtypes |= self._find_category_dtypes()

    def _read_terms(self, columns: Collection[str]) -> Iterator[_DesignTerm]:
        for term, span in self._spec.term_slices.items():
            codes = [factor.code if self._is_patsy else factor.expr for factor in term.factors]
            input_columns = frozenset(name for code in codes for name in find_column_names(code, columns))
            if len(codes) != 1 or not input_columns:
                yield _DesignTerm(span, input_columns, not input_columns, False)
            elif self._is_categorical(term.factors[0]):
                is_linear_term = len(input_columns) == 1 and _is_column(codes[0], columns, wrappers=("C", "Q"))
                yield _DesignTerm(span, input_columns, is_linear_term, is_linear_term)
            else:
                is_linear_term = _is_column(codes[0], columns, wrappers=("Q", "center", "standardize"))
                yield _DesignTerm(span, input_columns, is_linear_term, False)

    def _find_category_dtypes(self) -> dict[str, pd.CategoricalDtype]:
        """Return dtypes for the columns used only as categories. patsy encodes other dtypes one row at a time."""
        uses: dict[str, set[Any]] = {name: set() for name in self._used_columns}
        for factor, info in self._spec.factor_infos.items():
            is_bare_column = _is_column(factor.code, self._used_columns, wrappers=("C", "Q"))
            for name in find_column_names(factor.code, self._used_columns):
                uses[name].add(info.categories if is_bare_column else None)
        consistent = {name: categories.pop() for name, categories in uses.items() if len(categories) == 1}
        # Boolean columns are already fast.
        convertible = {
            name: categories for name, categories in consistent.items() if categories not in (None, (False, True))
        }
        return {name: pd.CategoricalDtype(list(categories)) for name, categories in convertible.items()}

    def _is_categorical(self, factor: Any) -> bool:
        if self._is_patsy:
            return self._spec.factor_infos[factor].type == "categorical"
        return self._spec.encoder_state[factor.expr][0].value == "categorical"

    def build_design(self, table: Table) -> Array:
        user_frame = apply_column_names(table, self._names).reset_index(drop=True)
        frame = pd.DataFrame(
            {name: self._cast_to_fitted_dtype(user_frame[name]) for name in self._used_columns},
            user_frame.index,
            copy=False,
        )
        try:
            if not self._is_patsy:
                # formulaic keeps no namespace, so `results.predict` evaluates the formula in that of its own module.
                context = vars(statsmodels.base.model)
                return np.asarray(self._spec.get_model_matrix(frame, context=context, na_action="raise"), float)
            from patsy import build_design_matrices

            return np.asarray(build_design_matrices([self._spec], frame, NA_action="raise")[0], float)
        except Exception as error:  # The formula may call any code.
            raise ValueError(
                f"The formula fails on these rows: {error}\nExpected rows that results.predict takes, without missing "
                "values or categories that the model was not fitted on."
            ) from error

    def _cast_to_fitted_dtype(self, column: pd.Series) -> Any:
        """Cast `column` to its training dtype: patsy rejects reordered categories, and encodes any object column."""
        fitted = self._fitted_dtypes.get(column.name)
        if isinstance(fitted, pd.CategoricalDtype):
            return pd.Categorical.from_codes(fitted.categories.get_indexer(column.to_numpy(object)), dtype=fitted)
        if fitted is not None and fitted.kind in "iuf" and column.dtype.kind not in "iuf":
            return to_float_column(column, self._names.index(str(column.name)))
        return column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column

    def _has_dependent_training_rows(self) -> bool:
        """Return whether a term, such as ``x / x.max()``, gives a training row another value when it is alone.

        A statistic of a column is the same for a single row only at some values, so each column's extremes are tried.
        """
        if self._training_frame is None:
            return False
        frame = self._training_frame.reindex(columns=list(self._names)).dropna(subset=self._used_columns)
        if frame.empty:
            return False
        columns = set().union(*(term.input_columns for term in self._terms if not term.is_linear_term))
        codes = [pd.factorize(frame[name], sort=frame[name].dtype != object)[0] for name in sorted(columns)]
        extremes = np.unique([index for column in codes for index in (column.argmin(), column.argmax())]).astype(int)
        sampled = sample_indices(len(frame), _SAMPLE_ROW_COUNT)
        try:
            batch_design = self.build_design(frame.iloc[np.r_[extremes, sampled]])
        except ValueError:
            # The fit dropped rows on which the formula is undefined. `RowIndependenceCheck` still tests X.
            return False

        tolerance = _ROW_TOLERANCE * np.abs(batch_design).max(axis=0)
        for index, expected in zip(extremes, batch_design, strict=False):
            try:
                single_design = self.build_design(frame.iloc[[index]])[0]
            except ValueError:
                return True
            if not (np.abs(single_design - expected) <= tolerance).all():
                return True
        return False

    def prepend_to_model(self, design_model: TableModel, is_linear: bool) -> TableModel:
        """Compose the formula with `design_model`. `is_linear` says whether the output is linear in the design."""
        names = self._names
        has_only_linear_terms = all(term.is_linear_term for term in self._terms)
        bind_check = None
        if not has_only_linear_terms:
            check = RowIndependenceCheck(self.build_design, "The formula", _DEPENDENCE_HINT)
            if self._has_dependent_training_rows():
                raise check.build_error()
            bind_check = check.bind
        design_model = replace(design_model, feature_names=None)
        steps = OpaqueSteps("the formula")
        model = prepend_opaque_steps(self.build_design, design_model, steps, len(names), names, bind_check)
        is_columnwise = all(len(term.input_columns) <= 1 for term in self._terms)
        if not (has_only_linear_terms or (is_linear and is_columnwise)):
            return model

        # The attributions depend only on the design matrix at the path endpoints.
        source = np.zeros(design_model.n_features, int)
        categorical = np.zeros(design_model.n_features, bool)
        for term in self._terms:
            source[term.columns] = names.index(min(term.input_columns, default=names[0]))
            categorical[term.columns] = term.is_categorical
        return replace(
            model, encoding=Encoding(model.encoding.apply, source, categorical, binder=model.encoding.binder)
        )


def _parse_expression(code: str) -> ast.expr | None:
    try:
        return ast.parse(code, mode="eval").body
    except SyntaxError:
        return None


def find_column_names(code: str, columns: Collection[str]) -> set[str]:
    if code in columns:
        return {code}
    if (tree := _parse_expression(code)) is None:
        return {name for name in columns if str(name) in code}
    functions = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    identifiers = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in functions}
    quoted = (node.args[0] for node in ast.walk(tree) if _is_call_to(node, ["Q"]))  # type: ignore[attr-defined]
    return (identifiers | {getattr(node, "value", "") for node in quoted}) & set(columns)


def _is_call_to(node: ast.AST | None, functions: Collection[str]) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in functions and bool(node.args)


def _is_column(code: str, columns: Collection[str], wrappers: Collection[str]) -> bool:
    """Return whether `code` is a column name, optionally wrapped in calls to the functions in `wrappers`."""
    node: Any = _parse_expression(code)
    while _is_call_to(node, wrappers):
        node = node.args[0]
    return code in columns or isinstance(node, ast.Name | ast.Constant)
