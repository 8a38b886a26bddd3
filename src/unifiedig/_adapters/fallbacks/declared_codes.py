"""The missing-value codes that a model without an adapter declares for its own input columns."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline

#: The parameter that holds the code in scikit-learn's imputers, and in XGBoost's estimators.
_CODE_PARAMETERS = ("missing_values", "missing")


def iter_declared_codes(estimator: Any, features: list[int]) -> Iterator[tuple[float, list[int]]]:
    """Yield each code that `estimator` declares, with the entries of `features`, its input columns, that it covers."""
    if isinstance(estimator, Pipeline):
        steps = (step for _, step in estimator.steps if step not in (None, "passthrough"))
        yield from iter_declared_codes(next(steps, None), features)
    elif isinstance(estimator, FeatureUnion):
        for _, transformer in estimator.transformer_list:
            yield from iter_declared_codes(transformer, features)
    elif isinstance(estimator, ColumnTransformer):
        for name, transformer, _ in estimator.transformers_:
            indices = estimator._transformer_to_input_indices[name]
            yield from iter_declared_codes(transformer, [features[index] for index in indices if index < len(features)])
    elif hasattr(estimator, "best_estimator_"):
        yield from iter_declared_codes(estimator.best_estimator_, features)
    elif hasattr(estimator, "get_params") and features:
        for code in (getattr(estimator, parameter, None) for parameter in _CODE_PARAMETERS):
            if isinstance(code, Real) and np.isfinite(float(code)):
                yield float(code), features
