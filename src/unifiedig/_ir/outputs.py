"""What a model's raw outputs mean."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from unifiedig._ir.arrays import EPS64, Array
from unifiedig._ir.function import Function

#: Classes are mutually exclusive and have scores or probabilities. Labels are independent binary outputs.
type OutputKind = Literal["regression", "scores", "probabilities", "label_scores", "label_probabilities"]


class ResolvedOutputs(NamedTuple):
    """Marks raw outputs that are already the requested quantity, such as a continuation's log probability."""

    scale: str
    #: The output names of each row. A row with fewer names than outputs is padded with zero outputs.
    names: list[list[str]]
    #: Whether all rows have the same target.
    is_shared: bool
    per_token: bool


@dataclass(frozen=True)
class Outputs:
    """The kind, count and labels of a model's raw outputs, and their conversions to other scales."""

    kind: OutputKind
    #: A classifier with one output, of any kind, is binary and has two labels.
    output_count: int
    #: Class labels, or the names of a regressor's outputs; None numbers them.
    labels: tuple[Any, ...] | None = None
    #: Machine epsilon of the arithmetic behind the library's prediction.
    eps: float = EPS64
    #: Turns scores into the logits behind `predict_proba`; None if they are those logits already.
    logits: Function | None = None
    #: Turns scores into `predict_proba`, in place of `logits`, if a probability can be zero.
    probabilities: Function | None = None
    #: Maps raw outputs to the index of the predicted class; None if that is the argmax.
    predict_class: Callable[[Array], Array] | None = None
    #: From a regressor's predictions to its scores before the link; None if the link is not known.
    link_inverse: Function | None = None
    #: The shape of one row's outputs, if multidimensional. Such outputs are not classes.
    shape: tuple[int, ...] | None = None
    resolved: ResolvedOutputs | None = None
    #: The class probabilities need not sum to one. With scores, each is the sigmoid of its own logit.
    is_one_vs_all: bool = False
    #: `kind` is only a network's default, which the call's `target` may override.
    is_assumed: bool = False

    @property
    def is_multilabel(self) -> bool:
        return self.kind in ("label_scores", "label_probabilities") and self.output_count > 1
