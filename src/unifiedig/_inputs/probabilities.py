"""Verifies the translated link from scores to probabilities against the classifier's `predict_proba`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unifiedig._ir import Array, Options, Outputs, PublicCall, Table, TableModel
from unifiedig._ir.functions.probability import build_probability_function


def create_probability_call(predict_proba: Callable[[Any], Any], outputs: Outputs) -> PublicCall:
    """Return the comparison of `predict_proba` with the probabilities that `outputs` declares for the raw outputs."""

    def predict_probabilities(rows: Any) -> Array:
        result = predict_proba(rows)
        # For several labels, scikit-learn returns a list of (rows, 2) arrays, and skorch (rows, 2, labels).
        if isinstance(result, list):
            return np.column_stack([label[:, 1] for label in result])
        return result[:, 1] if outputs.is_multilabel and np.ndim(result) == 3 else result

    link = build_probability_function(outputs, None, logarithm=False)
    return PublicCall("predict_proba", predict_probabilities, link, min_magnitude=1.0)


def add_probability_check(model: TableModel, options: Options) -> TableModel:
    """Return `model` with a verifier that also checks probabilities, if the explained output depends on them.

    The completeness check cannot detect a wrong link, since it applies the translated link to the library's scores.
    """
    if model.verifier.predict_proba is None:
        return model
    if not options.needs_probabilities:
        return model.replace_verifier(predict_proba=None)
    public_call = create_probability_call(model.verifier.predict_proba, model.outputs)

    def predict(table: Table) -> Array:
        raw = np.asarray(model.verifier.predict(table), float)
        if np.isfinite(raw).all() and (mismatch := public_call.measure_mismatch(table, raw, model.outputs.eps)) != 0:
            difference = "in shape" if mismatch is None else f"by {mismatch:.3g}"
            raise RuntimeError(
                f"The translation of this classifier's probabilities differs from its own predict_proba {difference}, "
                "so the attributions would be wrong. If the model was changed after the explainer was built, build a "
                "new explainer. Otherwise it uses a setting that is misread; please report it."
            )
        return raw

    return model.replace_verifier(predict=predict, predict_proba=None)
