"""The predicted class and log loss of boosted classifiers match the models' prediction methods."""

import lightgbm
import numpy as np
import pytest
import xgboost
from catboost import CatBoost, CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from xgboost import XGBClassifier

import unifiedig as uig
from tests.cases.trees import build_catboost, build_lightgbm, build_xgboost, check_log_loss, check_values
from tests.links import check_class, check_loss, make_noisy_classes
from tests.oracle import compute_step_oracle
from unifiedig._adapters.lightgbm import adapter

XGBOOST = "binary:logistic binary:logitraw binary:hinge reg:logistic reg:squarederror rank:pairwise count:poisson"
LIGHTGBM = "binary cross_entropy cross_entropy_lambda regression huber poisson tweedie"
FOREST = {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}
BINARY = {
    **{f"xgboost {name}": build_xgboost(XGBClassifier, objective=name) for name in XGBOOST.split()},
    **{f"lightgbm {name}": build_lightgbm(LGBMClassifier, objective=name) for name in LIGHTGBM.split()},
    "xgboost linear": XGBClassifier(booster="gblinear", objective="reg:squarederror", n_estimators=5, n_jobs=1),
    "lightgbm root": build_lightgbm(LGBMClassifier, objective="regression", reg_sqrt=True),
    "lightgbm forest": build_lightgbm(LGBMClassifier, objective="cross_entropy_lambda", **FOREST),
    "catboost": build_catboost(CatBoostClassifier),
    "catboost focal": build_catboost(CatBoostClassifier, loss_function="Focal:focal_alpha=0.3;focal_gamma=2"),
}
MULTICLASS = {
    "xgboost": build_xgboost(XGBClassifier),
    "xgboost softmax": build_xgboost(XGBClassifier, objective="multi:softmax"),
    "lightgbm forest": build_lightgbm(LGBMClassifier, **FOREST),
    "lightgbm against all": build_lightgbm(LGBMClassifier, objective="multiclassova", sigmoid=2.0),
    "catboost against all": build_catboost(CatBoostClassifier, loss_function="MultiClassOneVsAll"),
}


@pytest.mark.parametrize(("name", "n_classes"), [(name, 2) for name in BINARY] + [(name, 3) for name in MULTICLASS])
def test_class_and_loss_match_the_model(name, n_classes):
    X, y = make_noisy_classes(n_classes)
    model = (BINARY if n_classes == 2 else MULTICLASS)[name].fit(X, y)
    check_class(model, X)
    check_loss(model, X, y)


def test_loss_attributions_under_non_logistic_link():
    X, y = make_noisy_classes(2)
    model = build_xgboost(XGBClassifier, objective="count:poisson", n_estimators=3).fit(X, y)
    expected = compute_step_oracle(lambda rows: -np.log(model.predict_proba(rows)[:, 1]), X[:3], X[3:5])
    assert_allclose(uig.LossExplainer(model, X[3:5], loss="log_loss")(X[:3], [1, 1, 1]).values, expected, atol=1e-5)


def test_verification_detects_incorrect_link(monkeypatch):
    X, y = make_noisy_classes(2)
    monkeypatch.setattr(adapter, "_LOGIT_OBJECTIVES", ("regression",))
    with pytest.raises(RuntimeError, match="differs from its own predict_proba"):
        uig.LossExplainer(build_lightgbm(LGBMClassifier, objective="regression").fit(X, y), X[:1], loss="log_loss")(
            X, y
        )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda member: CalibratedClassifierCV(member, cv=2),
        lambda member: VotingClassifier([("only", member)], voting="soft"),
        lambda member: StackingClassifier([("only", member)], cv=2),
        lambda member: BaggingClassifier(member, n_estimators=2, random_state=0),
    ],
    ids=["calibration", "vote", "stack", "bagging"],
)
@pytest.mark.parametrize("name", ["xgboost", "lightgbm forest", "lightgbm against all", "catboost against all"])
def test_meta_estimator_uses_nested_booster_outputs(name, wrap):
    X, y = make_noisy_classes(3)
    check_loss(wrap(clone(MULTICLASS[name])).fit(X, y), X, y)


@pytest.mark.parametrize(("scale", "link"), [("probability", None), ("log_probability", np.log)])
@pytest.mark.parametrize("name", ["lightgbm against all", "catboost against all"])
def test_one_vs_all_probabilities_are_not_renormalized(name, scale, link):
    X, y = make_noisy_classes(3)
    model = clone(MULTICLASS[name]).fit(X, y)
    expected = (link or np.asarray)(model.predict_proba(X[:3]))
    result = check_values(model, X, model.predict_proba, link=link, output_scale=scale)
    assert_allclose(result.base_values + result.values.sum(axis=1), expected)
    selected = uig.Explainer(model, X[3:5], output_scale=scale)(X[:3], target=2)
    assert_allclose(selected.base_values + selected.values.sum(axis=1), expected[:, 2])


def test_one_vs_all_with_two_classes():
    X, y = make_noisy_classes(2)
    model = build_catboost(CatBoostClassifier, loss_function="MultiClassOneVsAll").fit(X, y)
    check_values(model, X, lambda rows: model.predict_proba(rows)[:, 1], output_scale="probability")
    check_log_loss(model, X, y)


def test_selected_baselines_keep_the_mean_one_vs_all_loss():
    X, y = make_noisy_classes(3)
    model = clone(MULTICLASS["lightgbm against all"]).fit(X, y)
    result = uig.LossExplainer(model, X[:60], loss="log_loss", n_baselines=12)(X[:3], [0, 1, 2])
    assert_allclose(result.base_values, -np.log(model.predict_proba(X[:60])).mean(axis=0), atol=1e-3)


def compute_logistic_derivatives(scores, dataset):
    probabilities = expit(scores)
    return probabilities - dataset.get_label(), probabilities * (1 - probabilities)


class LogisticObjective:
    def calc_ders_range(self, scores, labels, weights):
        probabilities = expit(np.array(scores))
        return list(zip(np.array(labels) - probabilities, probabilities * (probabilities - 1), strict=True))


def train_with_custom_objective(library, X, y):
    """Return a native binary classifier, and the function that gives its raw scores."""
    if library == "lightgbm":
        parameters = {"objective": compute_logistic_derivatives, "verbose": -1, "num_threads": 1}
        booster = lightgbm.train(parameters, lightgbm.Dataset(X, y), 4)
        return booster, booster.predict
    if library == "xgboost":
        booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(X, y), 3, obj=compute_logistic_derivatives)
        return booster, booster.inplace_predict
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    model = CatBoost({"loss_function": LogisticObjective(), "eval_metric": "Logloss", "iterations": 4, **quiet})
    return model.fit(X, y), model.predict


@pytest.mark.filterwarnings("ignore:Failed to optimize method")
@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "catboost"])
def test_output_kind_declares_a_custom_objective_as_classification(library):
    X, y = make_noisy_classes(2)
    model, predict_scores = train_with_custom_objective(library, X, y)
    with pytest.raises(ValueError, match="output_kind='classification'"):
        uig.Explainer(model, X[:2], output_scale="probability")
    check_values(model, X, predict_scores, link=expit, output_scale="probability", output_kind="classification")
    loss = uig.LossExplainer(model, X[3:5], loss="log_loss", output_kind="classification")(X[:3], [1, 1, 1])
    assert_allclose(loss.base_values + loss.values.sum(axis=1), -np.log(expit(predict_scores(X[:3]))), atol=1e-6)


def test_custom_multiclass_objective_of_lightgbm():
    def compute_derivatives(scores, dataset):
        probabilities = softmax(scores, axis=1)
        return probabilities - np.eye(3)[dataset.get_label().astype(int)], probabilities * (1 - probabilities)

    X, y = make_noisy_classes(3)
    parameters = {"objective": compute_derivatives, "num_class": 3, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(X, y), 3)
    check_values(
        booster, X, link=lambda z: softmax(z, axis=1), output_scale="probability", output_kind="classification"
    )


def test_output_kind_cannot_contradict_a_declared_objective():
    X, y = make_noisy_classes(2)
    booster = xgboost.train({"objective": "count:poisson", "nthread": 1}, xgboost.DMatrix(X, y), 2)
    with pytest.raises(ValueError, match="contradicts"):
        uig.Explainer(booster, X[:2], output_kind="classification")


@pytest.mark.parametrize("wrong_rows", [slice(0, 2), slice(2, 4)], ids=["background", "X"])
def test_probabilities_are_verified_at_both_endpoints(monkeypatch, wrong_rows):
    X, y = make_noisy_classes(3)
    model = build_xgboost(XGBClassifier).fit(X, y)
    predict_proba = XGBClassifier.predict_proba

    def predict_rescaled(self, rows, **settings):
        is_wrong = np.isin(np.asarray(rows)[:, :1], X[wrong_rows, 0])
        return predict_proba(self, rows, **settings) * np.where(is_wrong, 0.5, 1)

    monkeypatch.setattr(XGBClassifier, "predict_proba", predict_rescaled)
    with pytest.raises(RuntimeError, match="predict_proba"):
        uig.Explainer(model, X[:2], output_scale="probability")(X[2:4])
