"""Each error about a table or its model gives a hint, and following the hint gives an explanation."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn._loss import HalfBinomialLoss
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
    VotingRegressor,
)
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import unifiedig as uig
from tests.cases.trees import (
    build_catboost,
    build_lightgbm,
    build_xgboost,
    make_categorical_frame,
    make_classes,
    make_table,
)

X, Y = make_table("continuous", 120)
BINARY_LABELS, MULTICLASS_LABELS = make_classes(Y, 2), make_classes(Y, 3)
NAMED = pd.DataFrame(X, columns=list("abcd"))
FRAME, PRICE = make_categorical_frame()
NUMBERED = FRAME.assign(town=FRAME.town.cat.rename_categories([10, 20, 30, 40, 50, 60])).drop(columns="kind")
TREE_NUMERIC = {"fallback": "tree_numeric", "tree_grid_size": 128}
FINITE_DIFFERENCE = {"fallback": "finite_difference"}


def explain(model, rows=X[:3], background=X[3:5], target=None, **options):
    """Explain `rows`, and assert that the result is complete and has a nonzero attribution."""
    result = uig.Explainer(model, background, on_incomplete="raise", **options)(rows, target)
    assert np.abs(result.values).max() > 0


def assert_rejected(message, model, *arguments, **options):
    with pytest.raises((TypeError, ValueError), match=message):
        explain(model, *arguments, **options)


def create_stump():
    return DecisionTreeRegressor(max_depth=3, random_state=0)


def create_gaussian_process(kernel):
    return GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None)


@pytest.mark.parametrize(
    ("model", "y", "options"),
    [
        (build_xgboost(objective="binary:hinge"), BINARY_LABELS, TREE_NUMERIC),
        (build_xgboost(objective="multi:softprob", num_class=3), MULTICLASS_LABELS, TREE_NUMERIC),
        (build_lightgbm(objective="multiclass", num_class=3), MULTICLASS_LABELS, TREE_NUMERIC),
        (HistGradientBoostingRegressor(loss=HalfBinomialLoss(), max_iter=3), BINARY_LABELS, TREE_NUMERIC),
        (
            AdaBoostClassifier(RandomForestClassifier(2, max_depth=2), n_estimators=3, random_state=0),
            BINARY_LABELS,
            TREE_NUMERIC,
        ),
        (KernelRidge(kernel="cosine"), Y, FINITE_DIFFERENCE),
        (SVR(kernel=lambda a, b: np.tanh(a @ b.T / 9)), Y, FINITE_DIFFERENCE),
        (create_gaussian_process(kernels.Matern(nu=2.5)), Y, FINITE_DIFFERENCE),
        (create_gaussian_process(kernels.RBF() * kernels.RBF(3)), Y, FINITE_DIFFERENCE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_suggested_fallback_works(model, y, options):
    assert_rejected(f"fallback='{options['fallback']}'", model.fit(X, y))
    explain(model, **options)


@pytest.mark.parametrize(
    ("message", "model", "y", "change"),
    [
        ("without linear_tree", build_lightgbm(linear_tree=True), Y, {"linear_tree": False}),
        (
            "strategy='prior'",
            GradientBoostingClassifier(init=DummyClassifier(strategy="stratified"), n_estimators=3),
            BINARY_LABELS,
            {"init__strategy": "prior"},
        ),
        (
            "stack_method='auto'",
            StackingClassifier([("a", LinearSVC())], stack_method="predict"),
            BINARY_LABELS,
            {"stack_method": "auto"},
        ),
        ("give it a classifier", OneVsRestClassifier(Ridge()), MULTICLASS_LABELS, {"estimator": LogisticRegression()}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_suggested_refit_works(message, model, y, change):
    assert_rejected(message, model.fit(X, y))
    explain(model.set_params(**change).fit(X, y))


@pytest.mark.parametrize(
    "model",
    [Ridge(), create_gaussian_process(kernels.RBF()), build_xgboost(), build_lightgbm(), build_catboost()],
    ids=lambda m: type(m).__name__,
)
def test_unfitted_model_is_explained_once_fitted(model):
    assert_rejected("call its fit method", model)
    explain(model.fit(X, Y))


def test_empty_booster_is_explained_once_loaded_or_trained():
    empty = xgboost.Booster()
    assert_rejected("train or load it", empty)
    empty.load_model(build_xgboost().fit(X, Y).get_booster().save_raw())
    explain(empty)
    empty = lightgbm.Booster({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, Y))
    assert_rejected("train it", empty)
    empty.update()
    explain(empty)


def test_lightgbm_is_supported_once_prediction_sums_all_trees():
    model = build_lightgbm(
        LGBMClassifier, pred_early_stop=True, pred_early_stop_freq=2, pred_early_stop_margin=1.0
    ).fit(X, BINARY_LABELS)
    assert_rejected(r"set_params\(pred_early_stop=False\)", model)
    explain(model.set_params(pred_early_stop=False))


def test_lightgbm_trees_with_consistent_zero_handling_are_supported():
    with_missing, y = make_table("missing")
    first = build_lightgbm(zero_as_missing=True).fit(with_missing, y)
    assert_rejected("train them all alike", build_lightgbm().fit(with_missing, y, init_model=first))
    explain(build_lightgbm(zero_as_missing=True).fit(with_missing, y, init_model=first))


def test_catboost_is_supported_without_absent_classes_or_embeddings():
    assert_rejected(
        "without classes_count",
        build_catboost(CatBoostClassifier, classes_count=4, loss_function="MultiClass").fit(X, MULTICLASS_LABELS),
    )
    explain(build_catboost(CatBoostClassifier, loss_function="MultiClass").fit(X, MULTICLASS_LABELS))
    assert_rejected(
        "to numeric columns", build_catboost(embedding_features=["all"]).fit(pd.DataFrame({"all": list(X)}), Y)
    )
    explain(build_catboost().fit(X, Y))


def test_independent_labels_are_supported_but_chains_raise():
    labels = np.c_[BINARY_LABELS, X[:, 0] > 0]
    assert_rejected("MultiOutputClassifier has one", ClassifierChain(LogisticRegression()).fit(X, labels))
    explain(MultiOutputClassifier(LogisticRegression()).fit(X, labels))


def test_svm_requires_one_vs_rest_and_named_kernel():
    assert_rejected(r"OneVsRestClassifier\(SVC\(\)\) or LinearSVC", SVC().fit(X, MULTICLASS_LABELS))
    explain(OneVsRestClassifier(SVC()).fit(X, MULTICLASS_LABELS))
    explain(LinearSVC().fit(X, MULTICLASS_LABELS))
    assert_rejected("with a named kernel", SVR(kernel="precomputed").fit(X @ X.T, Y))
    explain(SVR(kernel="linear").fit(X, Y))


def test_mlp_requires_multiple_classes():
    assert_rejected("fit it on more", MLPClassifier(3, max_iter=2).fit(X, 0 * BINARY_LABELS))
    explain(MLPClassifier(3, max_iter=2, random_state=0).fit(X, BINARY_LABELS))


def test_search_without_a_refit_is_explained_through_its_best_parameters():
    search = GridSearchCV(Ridge(), {"alpha": [1, 2]}, refit=False, cv=2).fit(X, Y)
    assert_rejected("best_params_", search)
    explain(Ridge(**search.best_params_).fit(X, Y))


def test_soft_voting_hint_appears_only_where_applicable():
    vote = VotingClassifier([("a", LogisticRegression())]).fit(X, BINARY_LABELS)
    assert_rejected("Set voting='soft'", vote)
    explain(vote.set_params(voting="soft"))
    vote = VotingClassifier([("a", LinearSVC())]).fit(X, BINARY_LABELS)
    assert_rejected("no score to explain. Explain its members", vote)
    explain(vote.estimators_[0])


def test_attribute_after_names_step_in_member_or_before_ensemble():
    vote = VotingRegressor([("a", make_pipeline(StandardScaler(), Ridge()))]).fit(X, Y)
    assert_rejected("Explain one member, or put the shared steps", vote, attribute_after="standardscaler")
    explain(vote.estimators_[0], attribute_after="standardscaler")
    preprocessed = make_pipeline(StandardScaler(), VotingRegressor([("a", Ridge())])).fit(X, Y)
    explain(preprocessed, attribute_after="standardscaler")


def test_bagging_scores_accept_model_classes_as_targets():
    model = BaggingClassifier(LinearSVC(), 3, random_state=0).fit(X, BINARY_LABELS)
    assert_rejected(r"target=model.predict\(X\)", model, target="predicted")
    explain(model, target=model.predict(X[:3]))
    with pytest.raises(ValueError, match="bag a classifier that has predict_proba"):
        uig.LossExplainer(model, X[3:5], loss="log_loss")(X[:3], BINARY_LABELS[:3])
    model.set_params(estimator=LogisticRegression()).fit(X, BINARY_LABELS)
    assert uig.LossExplainer(model, X[3:5], loss="log_loss")(X[:3], BINARY_LABELS[:3]).values.any()


def test_bagging_scores_require_all_classes_in_each_member():
    rare = np.r_[2, BINARY_LABELS[1:]]
    model = BaggingClassifier(make_pipeline(LinearSVC()), 9, random_state=0)
    assert_rejected("bootstrap=False and max_samples=1.0", model.fit(X, rare))
    explain(model.set_params(bootstrap=False, max_samples=1.0).fit(X, rare))


def test_boosted_trees_are_supported_on_encoded_categories():
    codes = X.round()
    if "categorical_features" in DecisionTreeClassifier().get_params():  # Since scikit-learn 1.10.
        tree = DecisionTreeClassifier(max_depth=2, categorical_features=[0])
        assert_rejected(
            "Encode the columns in a pipeline", AdaBoostClassifier(tree, n_estimators=3).fit(codes, BINARY_LABELS)
        )
    model = make_pipeline(OrdinalEncoder(), AdaBoostClassifier(n_estimators=5)).fit(codes, BINARY_LABELS)
    explain(model, codes[:9], codes[9:12])


@pytest.mark.parametrize(
    "model", [build_xgboost(enable_categorical=True), build_lightgbm()], ids=["xgboost", "lightgbm"]
)
def test_categories_require_frame_and_training_dtype(model):
    model.fit(NUMBERED, PRICE)
    rows, background = NUMBERED[:3], NUMBERED[3:5]
    assert_rejected("pass a frame", model, rows.to_numpy(float), background)
    explain(model, pd.DataFrame(rows.to_numpy(float), columns=rows.columns), background)
    assert_rejected("in the type they had in training", model, rows.astype({"town": str}), background)
    explain(model, rows.astype({"town": str}).astype({"town": int}), background)


def test_xgboost_unseen_category_hint_works():
    model = build_xgboost(enable_categorical=True).fit(FRAME, PRICE)
    assert_rejected("a known category or NaN", model, FRAME[:3].assign(town="Zell"), FRAME[3:5])
    for category in "Ash", np.nan:
        explain(model, FRAME[:3].assign(town=category), FRAME[3:5])


def test_xgboost_non_ascii_category_hint_works():
    def fit_model(categories):
        frame = FRAME.assign(town=FRAME.town.cat.rename_categories(categories))
        return build_xgboost(enable_categorical=True).fit(frame, PRICE), frame

    model, frame = fit_model({"Bay": "Båstad"})
    text = frame[:3].astype({"town": str})
    confusable, short = fit_model(list("ébüdfg"))
    if tuple(map(int, xgboost.__version__.split(".")[:2])) < (3, 4):
        assert_rejected("the category dtype that it had in training", model, text, frame[3:5])
        assert_rejected("refit with levels in ASCII, or with XGBoost 3.4", confusable, short[:3], short[3:5])
        confusable, short = fit_model(list("ebudfg"))
    explain(model, text.astype({"town": frame.town.dtype}), frame[3:5])
    explain(confusable, short[:3], short[3:5])


def test_lightgbm_requires_training_dtypes():
    model = build_lightgbm().fit(NUMBERED, PRICE)
    plain = NUMBERED.astype({"town": int})
    typed = plain.astype({"town": "category"})
    assert_rejected("Give the category dtype", model, plain[:3], plain[3:5])
    assert_rejected("Give the category dtype", model, plain[:3].astype({"garden": "category"}), typed[3:5])
    explain(model, typed[:3], typed[3:5])


def test_catboost_accepts_imputed_or_converted_categories():
    model = build_catboost(cat_features=["town"]).fit(NUMBERED, PRICE)
    for category, message, apply_fix in (np.nan, "fill it in", lambda c: c.fillna(10)), (10.5, "convert it", np.floor):
        rows = NUMBERED[:3].assign(town=category)
        assert_rejected(message, model, rows, NUMBERED[3:5])
        explain(model, rows.assign(town=apply_fix(rows.town)), NUMBERED[3:5])


RECORDS = NAMED[:3].to_dict("records")
WITH_MISSING = [RECORDS[0], {name: RECORDS[1][name] for name in "abc"}]


@pytest.mark.parametrize(
    ("message", "invalid", "fixed"),
    [
        ("Add, drop or rename", NAMED[:3].rename(columns={"a": "A"}), NAMED[:3]),
        ("pass an array to match by position", NAMED[:3].rename(columns={"a": "A"}), X[:3]),
        ("pass the columns that it was fitted on", X[:3, :2], X[:3]),
        ("collect it first", pl.from_pandas(NAMED[:3]).lazy(), pl.from_pandas(NAMED[:3]).lazy().collect()),
        ("write None for a missing value", WITH_MISSING, [WITH_MISSING[0], WITH_MISSING[1] | {"d": None}]),
        ("one value for each row", NAMED[:3].to_dict("list") | {"a": [1, 2]}, NAMED[:3].to_dict("list")),
        ("give every row the same columns", [[1, 2, 3, 4], [1, 2]], [[1, 2, 3, 4], [1, 2, 0, 0]]),
        ("pass at least one row", NAMED[:0], NAMED[:1]),
        ("convert or encode it", NAMED[:3].astype({"a": str}), NAMED[:3].astype({"a": str}).astype(float)),
        ("replace it", NAMED[:3].assign(a=np.inf), NAMED[:3].assign(a=1e9)),
        ("rescale it", NAMED[:3].assign(a=1e60), NAMED[:3].assign(a=1e30)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_table_hints_work(message, invalid, fixed):
    model = create_stump().fit(NAMED, Y)
    assert_rejected(message, model, invalid, NAMED[3:20])
    explain(model, fixed, NAMED[3:20])


def test_missing_value_weight_name_and_scalar_hints_work():
    model = Ridge().fit(NAMED, Y)
    assert_rejected("impute or drop it", model, NAMED[:3].mask(NAMED[:3] > 0))
    explain(model, NAMED[:3].mask(NAMED[:3] > 0).fillna(0))

    background = NAMED[3:6]
    weights = pd.Series([1, 2, 3])
    assert_rejected(
        "same index as background, or pass an array", model, NAMED[:3], background, baseline_weights=weights
    )
    for fixed in weights.set_axis(background.index), weights.to_numpy():
        explain(model, NAMED[:3], background, baseline_weights=fixed)

    assert_rejected("a column name or a position from 0 to 3", model, categorical_features=["e"])
    explain(model, categorical_features=["a", 3])

    assert_rejected("Pass a row or a table", np.sin, background=0, **FINITE_DIFFERENCE)
    explain(np.sin, background=np.zeros(4), **FINITE_DIFFERENCE)
