"""Both endpoints equal the user's own call on the user's own frame."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import unifiedig as uig

RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.normal(size=40), "b": RNG.normal(size=40)})
Y = X.a - X.b
NULLABLE = X.astype({"a": "Float64"})


def double_nullable(frame):
    """Depends on a dtype that the explainer converts."""
    return frame.astype(float) * (2 if isinstance(frame["a"].dtype, pd.Float64Dtype) else 1)


MODELS = {
    "predict": (make_pipeline(FunctionTransformer(double_nullable), Ridge()), Y),
    "predict_proba": (
        GridSearchCV(make_pipeline(FunctionTransformer(double_nullable), LogisticRegression()), {}, cv=2),
        Y > 0,
    ),
}


@pytest.mark.parametrize("method", MODELS)
def test_difference_from_the_public_call_is_an_error_at_either_endpoint(method):
    model, y = MODELS[method]
    model.fit(X, y)
    with pytest.raises(RuntimeError, match=f"own {method} on background"):
        uig.Explainer(model, NULLABLE)
    explainer = uig.Explainer(model, X[:3])
    explainer(X[:2])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"own {method} on X"):
            explainer(NULLABLE.iloc[:2, ::-1])


def test_function_that_casts_the_rows_follows_the_public_call():
    model = make_pipeline(FunctionTransformer(double_nullable), Ridge()).fit(NULLABLE, Y)
    explainer = uig.Explainer(lambda rows: model.predict(rows.astype(NULLABLE.dtypes)), NULLABLE, fallback="black_box")
    assert_allclose(explainer(NULLABLE[:2]).values, 2 * (X[:2] - X.mean()) * model[-1].coef_)


def test_none_in_a_frame_is_not_rewritten_but_in_a_record_means_missing():
    frame = X.assign(town=RNG.choice(["Ely", "Rye"], 40)).mask(np.eye(40, 3, 2, dtype=bool))
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["town"]), remainder="passthrough")
    model = make_pipeline(encoder, Ridge()).fit(frame, Y + 9 * frame.town.isna())
    with_none = frame[:1].assign(town=[None])
    assert abs(model.predict(with_none) - model.predict(frame[:1])) > 1

    explainer = uig.Explainer(model, frame[1:5])
    for row, equivalent in (with_none, with_none), (with_none.to_dict("records"), frame[:1]):
        result = explainer(row)
        assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(equivalent))


def test_public_call_prints_nothing_and_changes_no_setting(capfd):
    model = make_pipeline(StandardScaler(), RandomForestRegressor(3)).fit(X, Y)
    model[-1].set_params(verbose=2, n_jobs=2)
    uig.Explainer(model, X[:3])(X[:2])
    assert capfd.readouterr() == ("", "")
    assert (model[-1].verbose, model[-1].n_jobs) == (2, 2)
