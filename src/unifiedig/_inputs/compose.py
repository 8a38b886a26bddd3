"""Concatenation and composition of table models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from unifiedig._inputs.steps.row_independence import RowCheck
from unifiedig._inputs.steps.rows import sample_rows
from unifiedig._ir import Array, ColumnError, Encoding, Function, Outputs, Points, Table, TableModel, Verifier, to_dense
from unifiedig._ir.functions.affine import MAX_DENSE_OUTPUTS, Affine
from unifiedig._ir.functions.combine import chain, concat
from unifiedig._ir.model import TableTransform


@dataclass(frozen=True)
class OpaqueSteps:
    """Marks an encoding that must be evaluated along each path, since the endpoints do not determine its columns."""

    #: A noun phrase that names the opaque steps in messages.
    subject: str
    #: If set, the steps are opaque only if one of these features is numeric; they map other dtypes to codes.
    only_if_numeric: tuple[int, ...] | None = None
    #: Sentinel values that the steps treat as missing.
    missing_sentinels: tuple[float, ...] = ()
    #: The steps contain trees, so jumps in one column that are caused by different features may cancel.
    has_trees: bool = False
    #: The steps may contain any rule on several features, so their discontinuities are searched for next to the paths.
    has_custom_code: bool = True
    #: Every column depends only on the feature that `Encoding.source` gives.
    is_columnwise: bool = False


@dataclass(frozen=True)
class AffineEncoding(Encoding):
    """An encoding that maps x to ``slope * x + shift``. `slope` is zero for columns that are not affine."""

    slope: Array
    shift: Array
    opaque_steps: OpaqueSteps | None = None


def get_opaque_steps(encoding: Encoding) -> OpaqueSteps | None:
    return encoding.opaque_steps if isinstance(encoding, AffineEncoding) else None


def get_slope_and_shift(encoding: Encoding) -> tuple[Array, Array]:
    """Return the slope and shift of each column. Other encodings are the identity on numeric columns."""
    if isinstance(encoding, AffineEncoding):
        return encoding.slope, encoding.shift
    return np.where(encoding.categorical, 0.0, 1.0), np.zeros(len(encoding.source))


def prepend_transform(
    encoding: Encoding, transform: Callable[[Table], Table], map_error: Callable[[ColumnError, Table], Exception]
) -> Encoding:
    """Return `encoding` applied to ``transform(table)``. The caller replaces the fields that index the table.

    `map_error` takes an error in a column of the transformed table, and that table, and returns the error to raise.
    """

    def call_on_transformed[Result](function: Callable[[Table], Result], transformed: Table) -> Result:
        try:
            return function(transformed)
        except ColumnError as error:
            raise map_error(error, transformed) from None

    def encode_table(inner: Encoding, table: Table) -> Points:
        transformed = transform(table)
        return call_on_transformed(inner.apply, transformed)._replace(transformed=transformed)

    def bind_encoder(background: Table) -> Callable[[Table], Points]:
        return partial(encode_table, call_on_transformed(encoding.bind, transform(sample_rows(background))))

    return replace(encoding, apply=partial(encode_table, encoding), binder=bind_encoder if encoding.binder else None)


def select_input_columns(encoding: Encoding, columns: Array, select: Callable[[Table], Table]) -> Encoding:
    """Return `encoding` as that of a wider table, from which `select` takes the column indices `columns`."""

    def map_error(error: ColumnError, selected: Table) -> ColumnError:
        return ColumnError(int(columns[error.column_index]), error.problem)

    result = replace(prepend_transform(encoding, select, map_error), source=columns[encoding.source])
    if not (isinstance(result, AffineEncoding) and (steps := result.opaque_steps) and steps.only_if_numeric):
        return result
    features = tuple(columns[list(steps.only_if_numeric)].tolist())
    return replace(result, opaque_steps=replace(steps, only_if_numeric=features))


def add_row_check[Transform: TableTransform](
    transform: Transform, bind_check: Callable[[Table], RowCheck]
) -> Transform:
    """Return `transform` such that, once bound, it first validates each table with ``bind_check(background)``."""

    def bind_transform(background: Table) -> Callable[[Table], Any]:
        check_rows = bind_check(background)
        apply = transform.bind(background).apply

        def check_and_apply(table: Table) -> Any:
            check_rows(table)
            return apply(table)

        return check_and_apply

    return replace(transform, binder=bind_transform)


def concatenate_models(members: Sequence[TableModel]) -> TableModel:
    """Combine models on the same table into one regressor that concatenates their outputs."""
    function = concat([member.function for member in members])
    markers = {member.missing_marker for member in members}
    return replace(
        members[0],
        function=function,
        missing_marker=markers.pop() if len(markers) == 1 else "both",
        encoding=concatenate_encodings([member.encoding for member in members], may_be_sparse=not function.has_steps),
        verifier=Verifier(lambda table: np.hstack([member.verifier.predict(table) for member in members])),
        outputs=Outputs("regression", function.n_outputs, eps=max(member.outputs.eps for member in members)),
        offset=None,
    )


def append_function(
    model: TableModel, function: Function, predict: Callable[[Table], Array], outputs: Outputs
) -> TableModel:
    """Apply `function` to the raw outputs of `model`. `predict` is the library's prediction of the composition."""
    outputs = replace(outputs, eps=max(outputs.eps, model.outputs.eps))
    return replace(
        model, function=chain(model.function, function), verifier=Verifier(predict), outputs=outputs, offset=None
    )


def build_weighted_sum(weights: Sequence[float] | Array, output_count: int) -> Affine:
    """Build the weighted sum of concatenated members that have `output_count` outputs each."""
    matrix = sparse.kron(np.reshape(weights, (-1, 1)), sparse.eye_array(output_count))
    return Affine(matrix if output_count > MAX_DENSE_OUTPUTS else matrix.toarray())


def concatenate_encodings(encodings: Sequence[Encoding], *, may_be_sparse: bool) -> Encoding:
    """Combine encodings of the same table into one that concatenates their columns."""

    def encode_table(members: Sequence[Encoding], table: Table) -> Points:
        return concatenate_points([member.apply(table) for member in members], may_be_sparse=may_be_sparse)

    def bind_encoder(background: Table) -> Callable[[Table], Points]:
        return partial(encode_table, [encoding.bind(background) for encoding in encodings])

    combined_steps = None
    if member_steps := [steps for steps in map(get_opaque_steps, encodings) if steps]:
        conditions = [steps.only_if_numeric or () for steps in member_steps]
        combined_steps = OpaqueSteps(
            " or ".join(dict.fromkeys(steps.subject for steps in member_steps)),
            sum(conditions, ()) if all(conditions) else None,
            sum((steps.missing_sentinels for steps in member_steps), ()),
            any(steps.has_trees for steps in member_steps),
            any(steps.has_custom_code for steps in member_steps),
            all(steps.is_columnwise for steps in member_steps),
        )
    slope, shift = np.hstack([get_slope_and_shift(encoding) for encoding in encodings])
    source = np.concatenate([encoding.source for encoding in encodings])
    categorical = np.concatenate([encoding.categorical for encoding in encodings])
    binder = bind_encoder if any(encoding.binder for encoding in encodings) else None
    encode = partial(encode_table, encodings)
    return AffineEncoding(encode, source, categorical, slope, shift, combined_steps, binder=binder)


def concatenate_points(parts: Sequence[Points], *, may_be_sparse: bool) -> Points:
    """Concatenate the columns of `parts`. The result is sparse if `may_be_sparse` and any part is sparse."""
    peak_elements = max(part.peak_elements_per_row for part in parts)
    if may_be_sparse and any(sparse.issparse(part.values) for part in parts):
        return Points(
            sparse.hstack([sparse.csr_array(part.values) for part in parts], format="csr"), None, peak_elements
        )
    if len(parts) == 1:
        return parts[0]._replace(values=to_dense(parts[0].values))
    values = np.hstack([to_dense(part.values) for part in parts])
    if all(part.missing is None for part in parts):
        return Points(values, None, peak_elements)
    masks = [np.zeros(part.values.shape, bool) if part.missing is None else part.missing for part in parts]
    return Points(values, np.hstack(masks), peak_elements)
