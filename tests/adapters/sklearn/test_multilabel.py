"""Multilabel classifiers, compared with the oracle on each library's predicted probabilities."""

import pickle
from functools import partial

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose
from scipy.special import logit
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import unifiedig as uig
from tests.oracle import compute_smooth_oracle, compute_step_oracle

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3)).round(1)
Y = (X + X * X[:, [1, 2, 0]] + RNG.normal(size=X.shape) > 0).astype(int)
ROWS = X[:2]
BACKGROUND = X[4:6]

TREE_MODELS = {
    "forest": lambda: RandomForestClassifier(4, max_depth=3, min_samples_leaf=25, random_state=0),
    "tree": lambda: DecisionTreeClassifier(min_samples_leaf=40, random_state=0),
    "forests": lambda: MultiOutputClassifier(ExtraTreesClassifier(3, min_samples_leaf=30, random_state=0)),
    "lightgbm": lambda: OneVsRestClassifier(lightgbm.LGBMClassifier(n_estimators=4, n_jobs=1, verbose=-1)),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=4, max_depth=3, n_jobs=1),
    "vector leaves": lambda: xgboost.XGBClassifier(n_estimators=4, n_jobs=1, multi_strategy="multi_output_tree"),
    "catboost": lambda: catboost.CatBoostClassifier(
        iterations=4, depth=3, loss_function="MultiLogloss", verbose=0, allow_writing_files=False
    ),
}
SMOOTH_MODELS = {
    "logistic": lambda: MultiOutputClassifier(LogisticRegression()),
    "bayes": lambda: OneVsRestClassifier(GaussianNB()),
    "pipelines": lambda: OneVsRestClassifier(make_pipeline(StandardScaler(), LogisticRegression())),
    "perceptron": lambda: make_pipeline(
        StandardScaler(), MLPClassifier((4,), "tanh", learning_rate_init=0.05, tol=0.01, random_state=0)
    ),
}


def predict_label_probabilities(model, x):
    result = model.predict_proba(x)
    return np.column_stack([label[:, 1] for label in result]) if isinstance(result, list) else np.asarray(result, float)


@pytest.mark.parametrize("n_labels", [2, 3])
@pytest.mark.parametrize("name", TREE_MODELS | SMOOTH_MODELS)
def test_each_label_matches_oracle_on_every_scale(name, n_labels):
    y = Y[:, :n_labels]
    model = (TREE_MODELS | SMOOTH_MODELS)[name]().fit(X, y)
    oracle = compute_step_oracle if name in TREE_MODELS else compute_smooth_oracle
    for scale, link in [("auto", logit), ("probability", np.asarray), ("log_probability", np.log)]:
        explainer = pickle.loads(pickle.dumps(uig.Explainer(model, BACKGROUND, output_scale=scale)))
        expected = oracle(lambda x, link=link: link(predict_label_probabilities(model, x)), ROWS, BACKGROUND)
        result = explainer(ROWS)
        assert_allclose(result.values, expected, atol=2e-5)
        assert_allclose(
            result.base_values[0], link(predict_label_probabilities(model, BACKGROUND)).mean(axis=0), atol=1e-5
        )
        assert_allclose(explainer(ROWS, 1, versus=0).values, expected[..., 1] - expected[..., 0], atol=2e-5)

    def compute_loss(x):
        return -np.log(np.abs(1 - y[0] - predict_label_probabilities(model, x))).sum(axis=1)

    result = uig.LossExplainer(model, BACKGROUND, loss="log_loss")(ROWS, pd.DataFrame(y[:2]).add_prefix("tag"))
    assert_allclose(result.values[0], oracle(compute_loss, ROWS[:1], BACKGROUND)[0], atol=2e-5)


@pytest.mark.parametrize("name", ["forest", "lightgbm", "logistic"])
def test_multilabel_supports_pairing_standard_errors_and_baseline_selection(name):
    model = (TREE_MODELS | SMOOTH_MODELS)[name]().fit(X, Y)
    explainer = partial(uig.Explainer, model, output_scale="probability")
    per_baseline = np.array([explainer(baseline)(ROWS).values for baseline in BACKGROUND])
    assert_allclose(explainer(BACKGROUND, paired=True)(ROWS).values, per_baseline[[0, 1], [0, 1]], atol=1e-7)
    errors = explainer(BACKGROUND, standard_error=True)(ROWS).standard_error
    assert_allclose(errors, np.abs(per_baseline[0] - per_baseline[1]) / 2, atol=1e-7)
    expected = explainer(X)(ROWS).values
    assert np.abs(explainer(X, n_baselines=40)(ROWS).values - expected).sum() < 0.2 * np.abs(expected).sum()


@pytest.mark.parametrize(
    "model", [RidgeClassifier(), OneVsRestClassifier(LinearSVC()), MultiOutputClassifier(LinearSVC())]
)
def test_labels_without_predict_proba_support_only_scores(model):
    model.fit(X, Y)
    slopes = np.vstack([member.coef_ for member in getattr(model, "estimators_", [model])])
    assert_allclose(uig.Explainer(model, X[1])(X[0]).values[0], (X[0] - X[1])[:, None] * slopes.T)
    with pytest.raises(ValueError, match="needs predict_proba"):
        uig.Explainer(model, X[1], output_scale="probability")


@pytest.mark.filterwarnings("ignore:Label .* is present in all training examples")
@pytest.mark.parametrize(
    "model",
    [OneVsRestClassifier(LogisticRegression()), OneVsRestClassifier(TREE_MODELS["tree"]()), TREE_MODELS["forest"]()],
)
def test_constant_label_has_zero_attributions(model):
    model.fit(X, np.c_[np.zeros(300, int), Y[:, 0], np.ones(300, int)])
    result = uig.Explainer(model, BACKGROUND, output_scale="probability")(ROWS)
    assert_allclose(result.values[..., [0, 2]], 0, atol=1e-12)
    assert_allclose(result.base_values[:, [0, 2]], [[0, 1], [0, 1]], atol=1e-12)
    assert np.abs(result.values[..., 1]).max() > 0.01


def test_multilabel_text_pipeline_matches_coefficients():
    texts = ["cheap flight", "cheap hotel", "late flight", "dirty hotel", "late late train"]
    tags = [[1, 1], [1, 0], [0, 1], [0, 0], [0, 1]]
    model = make_pipeline(TfidfVectorizer(), OneVsRestClassifier(LogisticRegression())).fit(texts, tags)
    values = uig.Explainer(model, [""], attribute_after="tfidfvectorizer")(texts).values.toarray()
    slopes = np.vstack([member.coef_ for member in model[-1].estimators_])
    assert_allclose(values, model[0].transform(texts).toarray()[..., None] * slopes.T)


def test_catboost_label_names_are_valid_targets():
    model = TREE_MODELS["catboost"]().set_params(class_names=["fire", "flood", "theft"]).fit(X, Y)
    explainer = uig.Explainer(model, BACKGROUND)
    assert_allclose(explainer(ROWS, "flood").values, explainer(ROWS).values[..., 1])


def test_each_label_uses_separate_offset():
    offsets = X[:, ::-1]
    model = TREE_MODELS["xgboost"]().fit(X, Y, base_margin=offsets)
    result = uig.Explainer(model, BACKGROUND, output_scale="probability")(X[:1], offset=offsets[:1])
    expected = compute_step_oracle(
        lambda x: model.predict_proba(x, base_margin=offsets[[0] * len(x)]), X[:1], BACKGROUND
    )
    assert_allclose(result.values, expected, atol=1e-5)


def test_three_class_target_is_rejected_with_hint():
    y = np.c_[Y[:, 0], Y[:, 1] + Y[:, 2]]
    with pytest.raises(TypeError, match=r"Target 1 .* 3 classes.*Fit a classifier for it"):
        uig.Explainer(TREE_MODELS["forest"]().fit(X, y), BACKGROUND)
    model = SMOOTH_MODELS["logistic"]().fit(X, y)
    with pytest.raises(TypeError, match=r"estimators_\[1\]"):
        uig.Explainer(model, BACKGROUND)
    assert uig.Explainer(model.estimators_[1], BACKGROUND)(ROWS).values.shape == (2, 3, 3)
