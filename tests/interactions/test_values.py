"""The values of `compute_interactions`, against closed forms and against their definition."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, PolynomialFeatures
from sklearn.tree import DecisionTreeRegressor
from transformers import BertForSequenceClassification
from xgboost import XGBClassifier, XGBRegressor

import unifiedig as uig
from tests.cases.word_models import TEXT, create_model, create_tokenizer
from tests.interactions.reference import compute_public_reference, compute_reference
from tests.oracle import compute_smooth_oracle, compute_step_oracle

RNG = np.random.default_rng(0)
DATA = RNG.normal(size=(300, 4))
#: The coefficient of each product of two features.
PAIR_TERMS = np.array([[0, 2, 0, 0], [2, 0, 0, -1], [0, 0, 0, 0], [0, -1, 0, 0]], float)
SLOPES = np.array([1.0, 0.0, 3.0, -2.0])
BACKGROUND, X = DATA[:3], DATA[3:9]
WEIGHTS = np.array([0.5, 0.2, 0.3])


def predict_quadratic(points):
    return points @ SLOPES + ((points @ PAIR_TERMS) * points).sum(axis=1) / 2


TARGET = predict_quadratic(DATA)
CLASSES = np.digitize(TARGET, [-2, 2])


class QuadraticNetwork(torch.nn.Module):
    def forward(self, points):
        return points @ torch.tensor(SLOPES) + ((points @ torch.tensor(PAIR_TERMS)) * points).sum(dim=1) / 2


def make_frame():
    frame = pd.DataFrame(DATA[:, :3], columns=["a", "b", "c"])
    frame["kind"] = pd.Categorical(np.array(list("pqr"))[np.digitize(DATA[:, 3], [-0.5, 0.5])])
    frame.loc[frame.index % 4 == 1, "b"] = np.nan
    return frame


def assert_matches_definition(model, rows, background, atol=1e-9, arguments=None, **options):
    result = uig.Explainer(model, background, baseline_weights=WEIGHTS, **options).compute_interactions(
        rows, **arguments or {}
    )
    expected = compute_public_reference(model, rows, background, WEIGHTS, arguments, **options)
    assert np.abs(expected[:, ~np.eye(rows.shape[1], dtype=bool)]).max() > 10 * atol
    assert_allclose(result.values, expected, atol=atol)
    return result


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (make_pipeline(PolynomialFeatures(), LinearRegression()).fit(DATA, TARGET), {}),
        (predict_quadratic, {"fallback": "black_box"}),
        (predict_quadratic, {"fallback": "finite_difference"}),
        (uig.TorchModel(QuadraticNetwork(), dtype=torch.float64), {"output_kind": "regression"}),
    ],
    ids=["polynomial", "black_box", "finite_difference", "network"],
)
def test_quadratic_model_gives_pair_terms_and_main_effects(model, options):
    result = uig.Explainer(model, BACKGROUND, baseline_weights=WEIGHTS, **options).compute_interactions(X)
    change = X[:, None] - BACKGROUND
    expected = np.einsum("b,rbi,rbj,ij->rij", WEIGHTS, change, change, PAIR_TERMS) / 2
    main_effects = np.einsum("b,rbi,bi->ri", WEIGHTS, change, SLOPES + BACKGROUND @ PAIR_TERMS)
    assert_allclose(result.values, expected + main_effects[:, :, None] * np.eye(4), atol=1e-6)


def test_black_box_that_needs_integers_and_categories_matches_closed_form():
    def predict(frame):
        is_odd = frame["count"] % 2 if frame["count"].dtype.kind == "i" else 0
        return is_odd * (frame["kind"] == "q") + frame["amount"]

    background = pd.DataFrame({"count": [0], "kind": ["p"], "amount": [0.0]})
    rows = pd.DataFrame({"count": [1, 1, 0], "kind": ["q", "p", "q"], "amount": [2.0, 3.0, 4.0]})
    result = uig.Explainer(predict, background, fallback="black_box").compute_interactions(rows)
    assert_allclose(result.values[:, 0, 1] + result.values[:, 1, 0], [1, 0, 0], atol=1e-6)
    assert_allclose(result.values.diagonal(axis1=1, axis2=2), rows[["amount"]].to_numpy() * [0, 0, 1], atol=1e-6)


def test_additive_model_has_only_a_diagonal():
    model = LinearRegression().fit(DATA, TARGET)
    result = uig.Explainer(model, DATA).compute_interactions(X)
    assert_allclose(result.values, ((X - DATA.mean(axis=0)) * model.coef_)[:, :, None] * np.eye(4), atol=1e-12)


def test_tree_with_ties_matches_brute_force():
    data = RNG.integers(0, 4, size=(200, 3)).astype(float)
    model = DecisionTreeRegressor(max_depth=5, random_state=0).fit(data, data.prod(axis=1))
    rows = np.array([[3.0, 3, 3], [2, 3, 1], [3, 0, 2]])
    background = np.array([[0.0, 0, 0], [1, 2, 3]])
    result = uig.Explainer(model, background).compute_interactions(rows)
    expected = compute_reference(partial(compute_step_oracle, model.predict, grid=201), rows, background)
    assert_allclose(result.values, expected, atol=1e-9)
    assert result.method == "exact tree crossings"
    assert_array_equal(result.integration_error, 0)


def test_probability_matches_finite_differences():
    model = LogisticRegression().fit(DATA, CLASSES)
    result = uig.Explainer(model, BACKGROUND, output_scale="probability").compute_interactions(X[:2])
    expected = compute_reference(partial(compute_smooth_oracle, model.predict_proba), X[:2], BACKGROUND)
    assert_allclose(result.values, expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_deep_forest_on_integers_matches_definition(seed):
    rng = np.random.default_rng(seed)
    data = rng.integers(0, [2, 2, 3, 5, 5, 9], size=(300, 6)).astype(float)
    data[rng.random(data.shape) < 0.05] = np.nan
    model = RandomForestRegressor(3, random_state=seed).fit(data, rng.normal(size=(300, 2)))
    assert_matches_definition(model, data[3:60], data[:3])


@pytest.mark.parametrize(
    "model",
    [
        LGBMRegressor(n_estimators=10, min_child_samples=5, verbose=-1),
        XGBRegressor(n_estimators=10, enable_categorical=True),
        CatBoostRegressor(iterations=10, depth=4, cat_features=["kind"], verbose=0, allow_writing_files=False),
    ],
    ids=["lightgbm", "xgboost", "catboost"],
)
def test_booster_with_categories_and_missing_values_matches_definition(model):
    frame = make_frame()
    assert_matches_definition(model.fit(frame, TARGET), frame[3:12], frame[:3])


@pytest.mark.parametrize("output_scale", ["auto", "probability"])
@pytest.mark.parametrize("arguments", [{}, {"target": [0, 1, 2, 2, 1, 0]}, {"target": 2, "versus": 0}], ids=str)
def test_classifier_matches_definition(output_scale, arguments):
    model = XGBClassifier(n_estimators=5, max_depth=4).fit(DATA, CLASSES)
    assert_matches_definition(model, X, BACKGROUND, arguments=arguments, output_scale=output_scale)


@pytest.mark.parametrize("output_scale", ["auto", "probability"])
@pytest.mark.parametrize("options", [{"categorical_features": "all"}, {"missing_values": -99}], ids=str)
def test_midpoint_switches_match_definition(output_scale, options):
    data = np.where(DATA > 0.6, -99, DATA)
    model = XGBClassifier(n_estimators=5).fit(data, TARGET > 0)
    assert_matches_definition(model, data[3:20], data[:3], output_scale=output_scale, **options)


def test_predicted_target_is_the_class_of_the_original_row():
    model = XGBClassifier(n_estimators=5, max_depth=4).fit(DATA, CLASSES)
    explainer = uig.Explainer(model, BACKGROUND, output_scale="probability")
    expected = explainer.compute_interactions(X).values[np.arange(len(X)), :, :, model.predict(X)]
    assert_allclose(explainer.compute_interactions(X, target="predicted").values, expected, atol=1e-12)


@pytest.mark.parametrize("output_scale", ["auto", "margin"])
def test_offset_matches_definition(output_scale):
    model = XGBRegressor(n_estimators=5, objective="count:poisson").fit(DATA, np.exp(TARGET / 4))
    arguments = {"offset": np.linspace(-1, 1, len(X))}
    assert_matches_definition(model, X, BACKGROUND, arguments=arguments, output_scale=output_scale)


def add_spread(table):
    return np.column_stack([table, np.sort(table[:, :2], axis=1) @ [-1, 1]])


@pytest.mark.parametrize(
    ("steps", "atol"),
    [
        ([GradientBoostingRegressor(n_estimators=10, max_depth=5, random_state=0)], 1e-9),
        ([PCA(), GradientBoostingRegressor(n_estimators=10, random_state=0)], 1e-9),
        ([FunctionTransformer(add_spread), LinearRegression()], 5e-3),
    ],
    ids=["trees", "projection", "opaque"],
)
def test_pipeline_holds_source_columns_in_the_order_of_X(steps, atol):
    frame = make_frame()
    encoder = make_column_transformer((SimpleImputer(), ["a", "b", "c"]), (OneHotEncoder(), ["kind"]))
    if isinstance(steps[0], PCA):
        numeric = make_pipeline(SimpleImputer(), steps[0])
        steps = steps[1:]
        encoder = make_column_transformer((numeric, ["a", "b", "c"]), (OneHotEncoder(), ["kind"]))
    model = make_pipeline(encoder, *steps).fit(frame, TARGET)
    assert_matches_definition(model, frame.loc[3:8, ["b", "a", "kind", "c"]], frame[:3], atol)


@pytest.mark.parametrize("output_scale", ["auto", "probability"])
def test_paired_baselines_match_separate_explainers(output_scale):
    frame = pd.DataFrame(DATA, columns=list("abcd"))
    model = XGBClassifier(n_estimators=5, max_depth=4).fit(frame, TARGET > 0)
    rows = frame[:3]
    background = frame[10:16].set_axis([2, 0, 1, 0, 2, 0])
    result = uig.Explainer(model, background, paired=True, output_scale=output_scale).compute_interactions(rows)
    for label in rows.index:
        expected = compute_public_reference(
            model, rows.loc[[label]], background.loc[[label]], output_scale=output_scale
        )
        assert_allclose(result.values[label], expected[0], atol=1e-9)


@pytest.mark.parametrize("output_scale", ["auto", "probability"])
def test_selected_baselines_are_used_and_their_error_is_estimated(output_scale):
    model = XGBClassifier(n_estimators=10).fit(DATA, TARGET > 0)
    explainer = uig.Explainer(model, DATA, n_baselines=4, output_scale=output_scale)
    with pytest.warns(UserWarning, match="n_baselines") as caught:
        result = explainer.compute_interactions(X)
    assert any("interactions.background_error" in str(warning.message) for warning in caught)
    selected = explainer.background
    expected = compute_public_reference(model, X, selected.rows, selected.weights, output_scale=output_scale)
    assert_allclose(result.values, expected, atol=1e-9)

    off_diagonal = 1 - np.eye(4)
    whole = uig.Explainer(model, DATA, output_scale=output_scale).compute_interactions(X).values * off_diagonal
    actual_error = np.abs(result.values * off_diagonal - whole).sum() / np.abs(whole).sum()
    assert actual_error / 2 < result.background_error < 2 * actual_error


def test_absent_sparse_entries_are_held_as_missing_values():
    dense = np.where(np.abs(DATA) < 0.4, np.nan, DATA)
    table = sparse.csr_array(np.nan_to_num(dense))
    model = XGBClassifier(n_estimators=5).fit(table, TARGET > 0)
    result = uig.Explainer(model, table[:3], output_scale="probability").compute_interactions(table[3:9])
    expected = compute_public_reference(model, dense[3:9], dense[:3], output_scale="probability")
    assert_allclose(result.values, expected, atol=1e-9)


def test_sparse_input_matches_dense_input():
    data = sparse.random_array((100, 300), density=0.2, rng=0, format="csr")
    model = LogisticRegression().fit(data, np.arange(100) % 2)
    features = data[[3]].indices[:2].tolist()
    result = uig.Explainer(model, data[:2], output_scale="probability").compute_interactions(data[2:6], features)
    dense = data.toarray()
    expected = uig.Explainer(model, dense[:2], output_scale="probability").compute_interactions(dense[2:6], features)
    assert expected.importance().iloc[0] > 0
    assert_allclose(result.values, expected.values, atol=1e-12)


@pytest.mark.parametrize("options", [{"categorical_features": "all"}, {"missing_values": -2}], ids=str)
def test_network_with_midpoint_switches_matches_definition(options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double().eval()
    data = np.where(DATA > 0.6, -2, DATA)
    assert_matches_definition(model, data[3:9], data[:3], output_kind="regression", **options)


def test_network_with_paired_baselines_matches_closed_form():
    baselines = DATA[10:22].reshape(len(X), 2, 4)
    model = uig.TorchModel(QuadraticNetwork(), dtype=torch.float64)
    result = uig.Explainer(model, baselines, paired=True, output_kind="regression").compute_interactions(X)
    change = X[:, None] - baselines
    expected = np.einsum("rbi,rbj,ij->rij", change, change, PAIR_TERMS) / 4
    assert_allclose(result.values * (1 - np.eye(4)), expected, atol=1e-9)


class EmbeddingNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(5, 3)
        self.linear = torch.nn.Linear(2, 3)

    def forward(self, numbers, ids):
        return (self.linear(numbers) * self.embedding(ids)[:, 0]).sum(dim=1)


def test_network_with_an_embedding_matches_closed_form():
    torch.manual_seed(0)
    model = EmbeddingNetwork().double().eval()
    ids = np.array([[1], [2], [0]])
    explainer = uig.Explainer(model, (BACKGROUND[:1, :2], np.array([[0]])), output_kind="regression")
    result = explainer.compute_interactions((X[:3, :2], ids))
    table = model.embedding.weight.detach().numpy()
    slope_changes = (table[ids[:, 0]] - table[0]) @ model.linear.weight.detach().numpy()
    expected = slope_changes * (X[:3, :2] - BACKGROUND[0, :2]) / 2
    assert_allclose(result.values[:, :2, 2], expected, atol=1e-9)
    assert_allclose(result.values[:, 2, :2], expected, atol=1e-9)
    assert_allclose(result.values[:, 0, 1], 0, atol=1e-9)


class StepNetwork(torch.nn.Module):
    def forward(self, points):
        return (points[:, 0] > 0) * points[:, 1] + points[:, 2]


def test_network_rows_that_fall_back_to_a_black_box_match_closed_form():
    explainer = uig.Explainer(StepNetwork(), np.array([[-1.0, 0, 0]]), fallback="black_box", output_kind="regression")
    result = explainer.compute_interactions(np.array([[3.0, 2, 1], [-2, 2, 1]]))
    # The step is crossed a quarter of the way along the first row's path, and never on the second's.
    assert_allclose(result.values[0], [[0, 0.5, 0], [1.5, 0, 0], [0, 0, 1]], atol=0.02)
    assert_allclose(result.values[1], np.diag([0, 0, 1]), atol=1e-6)


@pytest.mark.parametrize("output_scale", ["auto", "probability"])
def test_rows_are_independent_across_blocks(output_scale):
    model = XGBClassifier(n_estimators=3, max_depth=4).fit(DATA, TARGET > 0)
    explainer = uig.Explainer(model, DATA[:90], output_scale=output_scale)
    together = explainer.compute_interactions(DATA[:100]).values
    assert_allclose(together[[0, 91, 99]], explainer.compute_interactions(DATA[[0, 91, 99]]).values, atol=1e-12)


def test_text_is_rejected():
    explainer = uig.Explainer(uig.TextModel(create_model(BertForSequenceClassification), create_tokenizer()), "base")
    with pytest.raises(TypeError, match="tables or arrays"):
        explainer.compute_interactions([TEXT])
