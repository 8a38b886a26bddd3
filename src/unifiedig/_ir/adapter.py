"""The arguments and result of an adapter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unifiedig._ir.model import TableModel
from unifiedig._ir.options import Options
from unifiedig._ir.request import Bindable

#: A description of a tabular model, or a model that must first be bound to its background.
type TranslatedModel = TableModel | Bindable
type Adapter = Callable[[Any, "AdapterContext"], TranslatedModel]


@dataclass(frozen=True)
class AdapterContext:
    """The second argument of an adapter."""

    options: Options
    #: Translates an estimator held inside the model, whatever its library: ``context.translate(inner, context)``.
    translate: Adapter
    #: The column count and names of the background, for a model that does not record them.
    columns: tuple[int | None, tuple[str, ...] | None] | None = None
    #: The method, such as ``"predict_proba"``, that an enclosing estimator calls on this one; None at the top level.
    method: str | None = None


def has_prediction_method(model: Any) -> bool:
    return any(hasattr(model, method) for method in ("predict", "predict_proba", "decision_function"))
