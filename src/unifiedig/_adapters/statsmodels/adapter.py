"""Translates fitted results, on the design matrix or through the model's formula."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._adapters.class_links import TO_BOTH_CLASSES, attach_probability_link
from unifiedig._adapters.statsmodels.formulas import DesignFormula, get_specification
from unifiedig._adapters.statsmodels.predictors import READERS, LinearPredictor
from unifiedig._inputs.bound_model import SchemalessModel
from unifiedig._inputs.columns import build_identity_encoding, to_float_matrix
from unifiedig._inputs.probabilities import add_probability_check
from unifiedig._ir import (
    AdapterContext,
    Array,
    Function,
    Options,
    Outputs,
    PublicCall,
    Table,
    TableModel,
    UnsupportedModelError,
    Verifier,
    to_dense,
)
from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import SIGMOID
from unifiedig._ir.model import Offset


def _translate_results(results: Any, context: AdapterContext) -> TableModel | SchemalessModel:
    model = getattr(results, "model", None)
    options = context.options
    predictor = READERS[type(model)](results) if type(model) in READERS else None
    if _has_fitted_offset(model) and (predictor is None or predictor.zero_offset_arguments is None):
        raise ValueError(
            f"This {type(model).__name__} was fitted with an offset or exposure, which offset= cannot supply for this "
            "type of model. Make it a column of X and explain a function that passes it on, such as "
            "lambda X: results.predict(X, offset=X['offset'].to_numpy()), with fallback='black_box'."
        )
    if predictor is None:
        raise UnsupportedModelError(f"The results of a {type(model).__name__} have no exact solver.")
    if options.attribute_after is not None:
        raise ValueError(
            f"attribute_after={options.attribute_after!r} names a pipeline's step or a network's layer, but this model "
            "has neither. Omit it."
        )

    outputs = _describe_outputs(predictor, options)
    # A link is either part of the explained function, or stays between the explained scores and `predict`.
    explains_scores = outputs.kind == "scores" or (options.output_scale == "margin" and predictor.labels is None)
    design_model = _translate_design(results, predictor, outputs, explains_scores)
    if get_specification(model) is None:
        return design_model

    is_linear = isinstance(design_model.function, Affine) and not (options.loss or options.needs_probabilities)
    design_model = add_probability_check(design_model, options)
    link = predictor.inverse_link if explains_scores else Identity(outputs.output_count)
    public_call = PublicCall(
        "predict", partial(_predict_array, results, **(predictor.zero_offset_arguments or {})), link
    )

    def translate_formula(column_count: int, names: tuple[str, ...] | None) -> TableModel:
        translation = DesignFormula(model, names).prepend_to_model(design_model, is_linear)
        return translation.replace_verifier(public_calls=(public_call,))

    return SchemalessModel("formula", translate_formula)


def _has_fitted_offset(model: Any) -> bool:
    """Return whether `model` was fitted with an offset or exposure. A GLM's flags survive `remove_data`."""
    return any(
        getattr(model, name, None) is not None or getattr(model, f"_has_{name}", False)
        for name in ("offset", "exposure")
    )


def _describe_outputs(predictor: LinearPredictor, options: Options) -> Outputs:
    link = predictor.inverse_link
    if predictor.labels is None or options.resolved_output_kind == "regression":
        return Outputs("regression", link.n_outputs, predictor.labels if link.n_outputs > 1 else None)
    if predictor.score_arguments is None:
        return Outputs("probabilities", link.n_outputs, predictor.labels)
    outputs = Outputs("scores", link.n_inputs, predictor.labels)
    is_logit = link.n_inputs > 1 or getattr(link, "scalar_function", None) is SIGMOID
    return outputs if is_logit else attach_probability_link(outputs, link)


def _predict_array(results: Any, rows: Any, **arguments: Any) -> Array:
    """Return `results.predict` as an array of shape (rows, outputs)."""
    prediction = results.predict(exog=rows, **arguments)
    # `PHReg` returns a record.
    return np.asarray(getattr(prediction, "predicted_values", prediction)).reshape(len(rows), -1)


def _translate_design(results: Any, predictor: LinearPredictor, outputs: Outputs, explains_scores: bool) -> TableModel:
    """Return the model on the columns of its design matrix."""

    def predict(table: Table, offsets: Array | None = None, *, as_scores: bool = explains_scores) -> Array:
        arguments = dict(predictor.zero_offset_arguments or {})
        if as_scores:
            arguments |= predictor.score_arguments or {}
        if offsets is not None:
            arguments["offset"] = offsets[:, 0]
        return _predict_array(results, to_dense(to_float_matrix(table)), transform=False, **arguments)

    def predict_proba(table: Table) -> Array:
        probabilities = predict(table, as_scores=False)
        return TO_BOTH_CLASSES(probabilities) if probabilities.shape[1] == 1 else probabilities

    model = results.model
    column_count, score_count = predictor.weights.shape
    link: Function = Identity(score_count) if explains_scores else predictor.inverse_link
    # Results that were saved without their data still have the names.
    design = model.data.orig_exog
    has_names = (
        isinstance(results.params, pd.Series | pd.DataFrame) if design is None else isinstance(design, pd.DataFrame)
    )
    takes_offset = predictor.zero_offset_arguments is not None
    return TableModel(
        chain(Affine(predictor.weights), link),
        build_identity_encoding(column_count),
        Verifier(
            predict,
            predict_proba=predict_proba if outputs.kind == "scores" else None,
            predict_scores=partial(predict, as_scores=True),
            predict_with_offset=predict,
        ),
        outputs,
        column_count,
        tuple(map(str, model.exog_names[:column_count])) if has_names else None,
        offset=Offset(link, is_required=_has_fitted_offset(model)) if takes_offset else None,
    )


ADAPTERS = dict.fromkeys(["ResultsWrapper", "Results", "PHRegResults"], _translate_results)
