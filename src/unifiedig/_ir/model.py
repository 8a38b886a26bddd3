"""A fitted tabular model, described as data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from unifiedig._ir.arrays import Array, Matrix, Table
from unifiedig._ir.function import Function
from unifiedig._ir.outputs import Outputs
from unifiedig._ir.public_call import PublicCall

type MissingMarker = Literal["nan", "none", "both"]


class Points(NamedTuple):
    """Rows in a function's input columns."""

    values: Matrix  # (n, columns) float64; never sparse for a step function
    missing: Array | None = None  # (n, columns) True where an imputed value stands for a missing one
    #: The maximum number of intermediate elements per row during encoding, if above the input and output sizes.
    peak_elements_per_row: int = 0
    #: The output of the pipeline's transformers, if encoding computed it.
    transformed: Table | None = None


@dataclass(frozen=True)
class PipelinePrediction:
    """A `Verifier.predict` in two stages, so that the output of `steps` can be reused from encoding."""

    steps: Callable[[Table], Table]
    final: Callable[[Table], Array]

    def __call__(self, table: Table) -> Array:
        return self.final(self.steps(table))


@dataclass(frozen=True)
class TableTransform[Result]:
    """A row-wise function of a table, and the step that binds it to the background."""

    #: Raises `ColumnError` for a column that the model cannot take.
    apply: Callable[[Table], Result]
    #: Maps the background to `apply` plus the validation that compares a table with it. None if there is no such step.
    binder: Callable[[Table], Callable[[Table], Result]] | None = field(default=None, kw_only=True)

    def bind(self, background: Table) -> Self:
        """Return the transform for the user's tables. The unbound one serves the points between their rows."""
        return self if self.binder is None else replace(self, apply=self.binder(background), binder=None)


@dataclass(frozen=True)
class Encoding(TableTransform[Points]):
    """Turns a table into the endpoints of paths. Every encoded column comes from one column of the table."""

    source: Array  # (columns,) column indices in the table
    categorical: Array  # (columns,) bool


@dataclass(frozen=True)
class Preprocess(TableTransform[Table]):
    """The steps up to `attribute_after`. They turn the user's table into the one whose columns are explained."""

    names: tuple[str, ...]


@dataclass(frozen=True)
class Offset:
    """How a library adds a per-row offset to a model's scores, as XGBoost does with `base_margin`."""

    #: From the scores to the raw outputs. Its stages, the same objects, are the last of the model's function.
    link: Function
    #: The bias that the library omits from the scores when it receives an offset.
    replaced_bias: Array | float = 0.0
    #: The dtype to which the library casts an offset.
    dtype: type = float
    #: The fitted model records an offset or exposure, so every call must pass one.
    is_required: bool = False


@dataclass(frozen=True)
class Verifier:
    """The calls into the model's library, against which a translation is verified. Each takes a table of n rows."""

    #: The raw outputs, (n, outputs.output_count). Completeness is measured against them.
    predict: Callable[[Table], Array]
    #: The probabilities, if `predict` returns scores. The link in `TableModel.outputs` is verified against them.
    predict_proba: Callable[[Table], Array] | None = None
    #: The scores under an offset of zero, (n, offset.link.n_inputs). Required if `TableModel.offset` is set.
    predict_scores: Callable[[Table], Array] | None = None
    #: `predict` under offsets of that shape. Required if `TableModel.offset` is set.
    predict_with_offset: Callable[[Table, Array], Array] | None = None
    #: For a model whose `predict` is assembled from its parts. One of these must agree with `predict`.
    public_calls: tuple[PublicCall, ...] = ()

    def prepend_steps(self, prediction: PipelinePrediction) -> "Verifier":
        """Return the verifier of a pipeline that predicts with `prediction` and ends in this verifier's model."""
        scores = self.predict_scores
        with_offset = self.predict_with_offset
        if scores is None or with_offset is None:
            return Verifier(prediction)
        return Verifier(
            prediction,
            predict_scores=lambda table: scores(prediction.steps(table)),
            predict_with_offset=lambda table, offsets: with_offset(prediction.steps(table), offsets),
        )

    def predict_encoded(self, table: Table, points: Points) -> Array:
        """Return `predict(table)`, reusing the output of a pipeline's steps if `points` holds it."""
        if isinstance(self.predict, PipelinePrediction) and points.transformed is not None:
            return self.predict.final(points.transformed)
        return self.predict(table)


@dataclass(frozen=True)
class TableModel:
    """A model for which ``function(encoding.apply(table).values)`` equals ``verifier.predict(table)``."""

    function: Function
    encoding: Encoding
    verifier: Verifier
    outputs: Outputs
    #: The columns of the user's table, and their names if the model was fitted with any.
    n_features: int
    feature_names: tuple[str, ...] | None = None
    #: How the library rewrites a column's name when it stores it.
    normalize_name: Callable[[str], str] = str
    #: The user passes a sequence of strings, which reaches the model as a table of one column.
    takes_documents: bool = False
    #: How the training data marked a missing value in a text column. scikit-learn distinguishes None from NaN.
    missing_marker: MissingMarker = "nan"
    #: Runs first; `encoding` and `verifier` then take its result.
    preprocess: Preprocess | None = None
    #: None if the library takes no offset for this model.
    offset: Offset | None = None
    #: Columns that a frame may have in addition to `feature_names`. The model does not read them, so they get zero.
    ignored_columns: tuple[str, ...] = ()
    #: Numbers that `encoding` treats as missing in every column.
    missing_sentinels: tuple[float, ...] = ()

    def replace_verifier(self, **calls: Any) -> "TableModel":
        """Return a copy in which the fields of `verifier` that `calls` names are replaced."""
        return replace(self, verifier=replace(self.verifier, **calls))
