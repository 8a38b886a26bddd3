"""Models behind opaque steps, which must be evaluated along each path because they cannot be parsed."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from unifiedig._inputs.columns import take_rows
from unifiedig._inputs.compose import AffineEncoding, OpaqueSteps, add_row_check, get_opaque_steps, prepend_transform
from unifiedig._inputs.missing_codes import MissingCodes
from unifiedig._inputs.schema import TableSchema
from unifiedig._inputs.steps.lookups import find_lookup_keys
from unifiedig._inputs.steps.row_independence import RowCheck
from unifiedig._inputs.steps.row_paths import EncodedRows
from unifiedig._inputs.steps.rows import concatenate_rows
from unifiedig._ir import (
    Array,
    Batch,
    ColumnError,
    Encoding,
    Function,
    Matrix,
    Paths,
    Table,
    TableModel,
    to_dense,
)
from unifiedig._ir.functions.differences import adapt_step_sizes
from unifiedig._ir.model import PipelinePrediction


def prepend_opaque_steps(
    transform: Callable[[Table], Table],
    final: TableModel,
    steps: OpaqueSteps,
    n_features: int,
    feature_names: tuple[str, ...] | None,
    bind_check: Callable[[Table], RowCheck] | None = None,
    source: Array | None = None,
) -> TableModel:
    """Return the model that applies the row-wise `transform`, which `steps` describes, and then `final`.

    Parameters
    ----------
    n_features, feature_names
        The columns of the table that `transform` takes.
    bind_check
        Maps the background to the check that validates each of the user's tables before it is transformed.
    source : (columns of `final`,), optional
        The only feature that each column depends on, if known.
    """

    def map_error(error: ColumnError, transformed: Table) -> ValueError:
        labels = getattr(transformed, "columns", range(transformed.shape[1]))
        return ValueError(f"Column {labels[error.column_index]!r} of what {steps.subject} gives {error.problem}")

    encoding = prepend_transform(final.encoding, transform, map_error)
    if bind_check:
        encoding = add_row_check(encoding, bind_check)
    inner = get_opaque_steps(final.encoding) or OpaqueSteps("", has_custom_code=False, is_columnwise=True)
    combined_steps = OpaqueSteps(
        steps.subject,
        missing_sentinels=steps.missing_sentinels + final.missing_sentinels,
        has_trees=steps.has_trees or inner.has_trees,
        has_custom_code=steps.has_custom_code or inner.has_custom_code,
        is_columnwise=source is not None and inner.is_columnwise,
    )
    zeros = np.zeros(len(final.encoding.source))
    encoded_source = zeros.astype(int) if source is None else source[final.encoding.source]
    return TableModel(
        final.function,
        AffineEncoding(
            encoding.apply, encoded_source, zeros.astype(bool), zeros, zeros, combined_steps, binder=encoding.binder
        ),
        final.verifier.prepend_steps(PipelinePrediction(transform, final.verifier.predict)),
        final.outputs,
        n_features,
        feature_names,
        missing_marker=final.missing_marker,
        offset=final.offset,
    )


@dataclass(frozen=True, eq=False)
class OpaqueTable:
    """A batch's baselines and rows, in that order, as the opaque steps take them."""

    steps: OpaqueSteps
    #: Applies the steps to points between the rows, and returns (points, columns).
    encode: Callable[[Table], Array]
    rows: EncodedRows
    #: (baselines + rows, features) True for the numbers that switch at the midpoint.
    is_discrete: Array
    #: Like `is_discrete`: the codes of `missing_values`, except those that the steps declare themselves.
    is_coded: Array
    #: (rows,) Indices in X, ascending.
    row_ids: Array
    feature_names: Sequence[object]
    #: (features,) Each feature's index in X; None if X has the model's order.
    feature_order: Array | None

    def find_endpoints(self, paths: Paths) -> tuple[Array, Array]:
        """Return the indices (paths,) in this table of each path's baseline and of its row."""
        assert paths.baseline_ids is not None
        baseline_count = len(self.is_discrete) - len(self.row_ids)
        rows = baseline_count + np.searchsorted(self.row_ids, paths.row_ids)
        return paths.expand_baselines(paths.baseline_ids), paths.expand_rows(rows)


@dataclass(frozen=True, eq=False)
class OpaqueStepsFunction(Function):
    """The function `inner` of encoded columns, which opaque `steps` move along a curve between a path's endpoints."""

    inner: Function
    steps: OpaqueSteps
    #: Called only by a solver that needs points between the endpoints, since it probes the steps.
    build_table: Callable[[], OpaqueTable]

    @property
    def n_inputs(self) -> int:  # type: ignore[override]
        return self.inner.n_inputs

    @property
    def n_outputs(self) -> int:  # type: ignore[override]
        return self.inner.n_outputs

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return self.inner(to_dense(x), row)

    def bound_rounding_error(self, x: Matrix, input_error: Matrix, eps: float, row: Array | None = None) -> Array:
        return self.inner.bound_rounding_error(to_dense(x), to_dense(input_error), eps, row)


def _encode_path_points(encoding: Encoding, subject: str, table: Table) -> Array:
    """Encode synthetic rows, with warnings suppressed since the user did not supply them."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return np.require(to_dense(encoding.apply(table).values), requirements=["C", "W"])
    except Exception as error:
        raise ValueError(
            f"The model fails between a baseline and a row, behind {subject}: {str(error).rstrip('.')}. If a column "
            "of numbers holds codes, list it in categorical_features. Otherwise choose a background from which the "
            "model is defined all the way, or name that step in attribute_after."
        ) from error


@dataclass(frozen=True, eq=False)
class OpaqueStepsBinding:
    """Stores the untransformed baselines, and wraps each batch's function in an `OpaqueStepsFunction`."""

    steps: OpaqueSteps
    encode: Callable[[Table], Array]
    baselines: Table
    #: (baselines, columns)
    encoded_baselines: Matrix
    #: (features,) of bool
    is_categorical: Array
    codes: MissingCodes

    @classmethod
    def from_encoding(
        cls, encoding: Encoding, baselines: Table, encoded: Matrix, declared: list[int], codes: MissingCodes | None
    ) -> "OpaqueStepsBinding | None":
        """Return None if the encoded endpoints determine the paths.

        `encoding` is not bound, so it skips the validation of user input. `declared` lists the `categorical_features`.
        """
        opaque_steps = get_opaque_steps(encoding)
        if opaque_steps is None or (opaque_steps.is_columnwise and len(set(declared)) == baselines.shape[1]):
            return None
        categorical = np.zeros(baselines.shape[1], bool)
        categorical[encoding.source[encoding.categorical]] = True
        categorical[list(opaque_steps.only_if_numeric or ())] = False
        categorical[declared] = True
        if opaque_steps.only_if_numeric is not None:
            is_interpolated = ~TableSchema.from_table(baselines).is_categorical & ~categorical
            if not is_interpolated[list(opaque_steps.only_if_numeric)].any():
                return None
        encode = partial(_encode_path_points, encoding, opaque_steps.subject)
        return cls(opaque_steps, encode, baselines, encoded, categorical, codes or MissingCodes({}))

    @cached_property
    def _is_discrete_in_background(self) -> Array:
        return self._find_discrete(self.baselines, self.encoded_baselines)

    def _find_discrete(self, table: Table, encoded: Matrix) -> Array:
        rows = EncodedRows(table, self.steps.missing_sentinels)
        return self.is_categorical | find_lookup_keys(rows, self.is_categorical, encoded, self.encode)

    def wrap_batch(
        self,
        batch: Batch,
        rows: Table,
        baseline_indices: Array | None,
        feature_order: Array | None,
        feature_names: Sequence[str] | None,
    ) -> Batch:
        """Return `batch` with an `OpaqueStepsFunction` function.

        Parameters
        ----------
        rows
            The batch's rows before the steps.
        baseline_indices
            The background rows that paired paths start from; None if all rows share the background.
        feature_order
            As in `OpaqueTable`.
        """
        paths = batch.paths

        @cache
        def build_table() -> OpaqueTable:
            baselines = self.baselines
            is_discrete = self._is_discrete_in_background
            if baseline_indices is not None:
                baselines = take_rows(baselines, baseline_indices)
                is_discrete = is_discrete[baseline_indices]
            sentinels = self.steps.missing_sentinels
            is_coded = np.vstack([self.codes.find_entries(table, sentinels) for table in (baselines, rows)])
            return OpaqueTable(
                self.steps,
                self.encode,
                EncodedRows(concatenate_rows(baselines, rows), sentinels),
                np.vstack([is_discrete, self._find_discrete(rows, paths.rows)]) | is_coded,
                is_coded,
                paths.row_ids,
                feature_names or range(rows.shape[1]),
                feature_order,
            )

        function = OpaqueStepsFunction(adapt_step_sizes(batch.function, paths, is_curved=True), self.steps, build_table)
        return replace(batch, function=function, paths=replace(paths, baseline_ids=np.arange(len(paths.weights))))
