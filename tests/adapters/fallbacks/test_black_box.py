"""The black box on functions and on scikit-learn's models."""

import pickle
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor, VotingClassifier, VotingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import unifiedig as uig
from tests.oracle import center_scores, compute_relative_error, compute_smooth_oracle, compute_step_oracle

BLACK_BOX = {"fallback": "black_box"}
RNG = np.random.default_rng(0)
X = np.c_[RNG.normal(size=(1500, 5)), RNG.integers(2, size=(1500, 2))]
Y = X @ RNG.normal(size=7) + 2 * X[:, 0] * X[:, 1] + 3 * X[:, 2] * X[:, 5] + 2 * X[:, 5] * X[:, 6]
CLASSES = np.digitize(Y, [-1, 2])
ROWS = X[1000:1012]


def booster():
    return HistGradientBoostingRegressor(max_iter=30, random_state=0)


def network():
    return MLPRegressor(hidden_layer_sizes=(16, 16), learning_rate_init=0.02, max_iter=30, random_state=0)


MODELS = {
    "booster": booster,
    "network": network,
    "mixture": lambda: VotingRegressor([("a", booster()), ("b", network())]),
}


@pytest.mark.parametrize("n_baselines", [1, 50])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_default_is_within_three_percent_of_exact_solver_with_valid_error_estimate(make, n_baselines):
    model = make().fit(X[:, :6], Y)
    background, rows = X[:n_baselines, :6], ROWS[:, :6]
    exact = uig.Explainer(model, background, **BLACK_BOX)(rows)
    result = uig.Explainer(model.predict, background, **BLACK_BOX)(rows)
    assert (result.method, "exact" in exact.method) == ("coordinate paths", True)
    assert_allclose(result.base_values + result.values.sum(axis=1), model.predict(rows), atol=1e-10)
    error = compute_relative_error(result.values, exact.values)
    assert error < 0.03
    assert error / 3 < np.average(result.integration_error, weights=np.abs(exact.values).sum(axis=1)) < 0.04


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_integer_and_correlated_features_are_within_three_percent_with_missing_values_and_weights(make):
    table = np.c_[(4 * X[:, :2]).round(), X[:, 2], X[:, 2] + X[:, 3] / 10, X[:, 5:]]
    if make is booster:
        table[::7, 0] = np.nan
    model = make().fit(table, Y)
    options = {"baseline_weights": np.arange(60.0), **BLACK_BOX}
    expected = uig.Explainer(model, table[:60], **options)(table[1000:1006]).values
    result = uig.Explainer(model.predict, table[:60], **options)(table[1000:1006])
    assert compute_relative_error(result.values, expected) < 0.03


def test_more_steps_converge_to_exact_solver_with_binary_features():
    model = booster().fit(X, Y)
    exact = uig.Explainer(model, X[:10])(ROWS[:4]).values
    coarse, fine = (uig.Explainer(model.predict, X[:10], n_steps=n, **BLACK_BOX)(ROWS[:4]).values for n in (64, 2048))
    assert compute_relative_error(fine, exact) < min(0.01, compute_relative_error(coarse, exact) / 3)


def predict_price(t):
    """Jumps at a threshold of every kind of column."""
    is_late = t.day.dt.month > 6
    is_big = t["size"].fillna(10) > 3
    return 1.0 * is_big * (1 + (t.town == "Ely").astype(int) + 2 * t.vip) + 4.0 * is_late * (t.grade.cat.codes > 0) * (
        t.n > 2.5
    )


def orders(n=14):
    rng = np.random.default_rng(1)
    return pd.DataFrame({
        "size": np.where(rng.random(n) < 0.3, np.nan, rng.uniform(0, 6, n)).astype(np.float32),
        "town": pd.Series(rng.choice(["Ely", "Rye", None], n), dtype="string").fillna("Hay"),
        "day": pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(rng.integers(365, size=n), "D"),
        "grade": pd.Categorical(rng.choice(["low", "high"], n), ["low", "high"], ordered=True),
        "vip": rng.random(n) < 0.5,
        "n": rng.integers(7, size=n),
    })  # fmt: skip


def test_function_receives_text_dates_categories_and_missing_values_in_input_dtypes():
    table = orders()
    seen = set()

    def record_calls(t):
        seen.add(tuple(t.dtypes[:-1]))
        return predict_price(t)

    result = uig.Explainer(record_calls, table[:8], n_steps=256, **BLACK_BOX)(table[8:11])
    assert seen == {tuple(table.dtypes[:-1])}
    assert (
        compute_relative_error(
            result.values, compute_step_oracle(predict_price, table[8:11], table[:8], categorical=["vip"], grid=101)
        )
        < 0.02
    )


def test_values_are_invariant_to_column_order_dtype_and_batching():
    table = orders()
    explainer = uig.Explainer(predict_price, table[:8], **BLACK_BOX)
    values = explainer(table[8:]).values
    messy = table[8:].astype({"town": "category", "grade": object, "n": "Int64", "size": float}).iloc[:, ::-1]
    assert_allclose(explainer(messy).values[:, ::-1], values)
    assert_allclose(explainer(table[-1:]).values, values[-1:])
    assert_allclose(pickle.loads(pickle.dumps(explainer))(table[8:]).values, values)


def test_categories_and_missing_values_absent_from_background_reach_function():
    def predict(t):
        return 1.0 * (t.kind == "new") + 2.0 * t.count_.isna() + 4.0 * (t.note == "x") + 8.0 * t.ok.isna()

    background = pd.DataFrame({"kind": pd.Categorical(["old"]), "count_": [3], "note": [np.nan], "ok": [True]})
    row = pd.DataFrame({"kind": ["new"], "count_": [np.nan], "note": ["x"], "ok": [None]})
    assert_allclose(uig.Explainer(predict, background, **BLACK_BOX)(row).values, [[1, 2, 4, 8]])


def test_integers_are_interpolated_as_floats_unless_function_requires_integers():
    endpoints = pd.DataFrame({"a": [0, 2], "b": [0, 4]})
    moved = uig.Explainer(lambda t: t.a * t.b**2, endpoints[:1], **BLACK_BOX)(endpoints[1:]).values
    assert_allclose(moved, [[32 / 3, 64 / 3]], rtol=0.01)

    squares = np.arange(5) ** 2
    whole = uig.Explainer(lambda t: t.a * squares[t.b], endpoints[:1], output_kind="regression", **BLACK_BOX)
    assert_allclose(whole(endpoints[1:]).values, [[1 + 9, 1 * 3 + 1 * 5 + 2 * 7]], rtol=0.03)
    with pytest.raises(ValueError, match=r"'b' of X contains 1.5; expected integers"):
        whole({"a": 1, "b": 1.5})


def test_integer_codes_suggest_categorical_features_and_switch_once_declared():
    def predict_rate(t):
        return t.code.map({10: 1.0, 20: 3.0}) * t.x

    endpoints = pd.DataFrame({"code": [10, 20], "x": [0.0, 2.0]})
    with pytest.raises(ValueError, match="list that column in categorical_features"):
        uig.Explainer(predict_rate, endpoints[:1], **BLACK_BOX)(endpoints[1:])
    result = uig.Explainer(predict_rate, endpoints[:1], categorical_features=["code"], **BLACK_BOX)(endpoints[1:])
    assert_allclose(result.values, [[2, 4]], rtol=0.02)
    with pytest.raises(ValueError, match="'kode', which is not a column"):
        uig.Explainer(predict_rate, endpoints[:1], categorical_features=["kode"], **BLACK_BOX)


@pytest.mark.parametrize("convert", [np.float32, sparse.csr_matrix, lambda x: x.astype(object), pd.DataFrame])
def test_arrays_keep_their_type(convert):
    background = convert(X[:3])

    def predict(rows):
        assert (type(rows), getattr(rows, "dtype", None)) == (type(background), getattr(background, "dtype", None))
        return rows @ np.arange(7.0)

    values = uig.Explainer(predict, background, **BLACK_BOX)(convert(ROWS)).values
    assert_allclose(sparse.csr_array(values).toarray(), (ROWS - X[:3].mean(axis=0)) * np.arange(7), atol=1e-5)


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 5))
def test_additive_functions_are_exact_whatever_their_shape(seed, n_baselines, width):
    rng = np.random.default_rng(seed)
    rows, background = rng.normal(size=(2, width)), rng.normal(size=(n_baselines, width))
    rows[rng.random(rows.shape) < 0.2] = np.nan
    weights = rng.uniform(0.01, 1, n_baselines)

    def compute_terms(x):
        return np.where(np.isnan(x), 5, np.floor(2 * x) + np.sin(x))

    result = uig.Explainer(lambda x: compute_terms(x).sum(axis=1), background, baseline_weights=weights, **BLACK_BOX)(
        rows
    )
    assert_allclose(result.values, compute_terms(rows) - np.average(compute_terms(background), 0, weights), atol=1e-10)
    assert (result.integration_error < 0.03).all()


class OpaqueModel:
    def __init__(self, model):
        self.predict_proba = model.predict_proba
        self.classes_ = model.classes_


def test_all_output_options_match_exact_solver():
    model = MLPClassifier(hidden_layer_sizes=(8,), learning_rate_init=0.02, max_iter=20, random_state=0).fit(X, CLASSES)

    def explain_with_both_solvers(kind, background, *arguments, call=None, **options):
        exact, actual = (kind(m, background, **options, **BLACK_BOX) for m in (model, OpaqueModel(model)))
        exact, actual = exact(ROWS, *arguments, **call or {}), actual(ROWS, *arguments, **call or {})
        assert compute_relative_error(actual.values, exact.values) < 0.03
        return exact, actual

    explain_with_both_solvers(uig.Explainer, X[:20], output_scale="probability")
    explain_with_both_solvers(uig.Explainer, X[:20], "predicted", call={"versus": 0})
    explain_with_both_solvers(uig.Explainer, X[:36].reshape(12, 3, 7), paired=True)
    explain_with_both_solvers(uig.LossExplainer, X[:20], CLASSES[:12], loss="log_loss")
    exact, actual = explain_with_both_solvers(uig.Explainer, X[:20], standard_error=True)
    assert compute_relative_error(actual.standard_error, exact.standard_error) < 0.05


def test_baseline_selection_on_raw_frame():
    table = orders(60)
    explainer = uig.Explainer(predict_price, table, n_baselines=20, check_completeness=False, **BLACK_BOX)
    assert tuple(explainer.background.rows.dtypes) == tuple(table.dtypes)
    whole = uig.Explainer(predict_price, table, check_completeness=False, **BLACK_BOX)(table[:6]).values
    assert compute_relative_error(explainer(table[:6]).values, whole) < 0.25


def test_nearest_neighbor_jumps_are_split_by_boundary_normal():
    points = np.array([[0.0, 0.0], [2.0, 1.0], [3.0, 4.0]])
    model = KNeighborsRegressor(1).fit(points, [0, 1, 3])
    with pytest.raises(TypeError, match="fallback='black_box'"):
        uig.Explainer(model, points[0])
    speeds = np.diff(points, axis=0) * [4, 3]
    expected = [1, 2] @ (speeds / speeds.sum(axis=1, keepdims=True))
    assert compute_relative_error(uig.Explainer(model, points[0], **BLACK_BOX)([4.0, 3.0]).values, expected) < 0.01


def test_oblique_jump_is_split_by_normal_velocity():
    result = uig.Explainer(lambda x: 1.0 * (x @ [1, 2, -1] > 2.2), [0.0] * 3, **BLACK_BOX)([3.0, 1.5, 1.2])
    assert compute_relative_error(result.values, np.array([[3, 3, -1.2]]) / 4.8) < 0.01


def test_oblique_jump_beside_switches_and_unused_feature():
    def predict(x):
        return (x[:, 0] + 2 * x[:, 1] > 1) * (1 + 4 * x[:, 2] * x[:, 3]) + x[:, 3]

    result = uig.Explainer(predict, [0.0] * 5, categorical_features=[2, 3], **BLACK_BOX)([[4.5, 1.5, 1, 1, 7]])
    assert_allclose(result.values, [[0.6, 0.4, 2, 3, 0]], rtol=0.001, atol=1e-12)


def test_oblique_jump_at_baseline_warns():
    """The paths never leave the box between their endpoints, so this boundary is seen from one side only."""
    explainer = uig.Explainer(lambda x: 1.0 * (x @ [2, -1] > 0), [0.0, 0.0], **BLACK_BOX)
    with pytest.warns(RuntimeWarning, match="estimated relative error"):
        assert_allclose(explainer([2.0, 2.0]).values.sum(), 1)


def test_distance_weighted_neighbors_get_their_jumps_and_slopes():
    model = KNeighborsRegressor(2, weights="distance").fit(X[:20, :2], Y[:20])
    start, end = X[20:22, :2]
    first, second = X[np.array(np.triu_indices(20, 1)), :2]
    velocities = (first - second) * (end - start)
    times = ((first - second) * ((first + second) / 2 - start)).sum(axis=1) / velocities.sum(axis=1)
    is_crossed = (times > 0) & (times < 1)

    def compute_changes(times, shift):
        points = start + times[:, None] * (end - start)
        return model.predict(points + shift * (end - start)) - model.predict(points - shift * (end - start))

    shares = velocities / velocities.sum(axis=1, keepdims=True)
    expected = compute_changes(times[is_crossed], 1e-9) @ shares[is_crossed]
    expected += [compute_changes((np.arange(4000) + 0.5) / 4000, 1e-7 * axis).mean() / 2e-7 for axis in np.eye(2)]
    assert_allclose(uig.Explainer(model, start, **BLACK_BOX)(end).values, [expected], rtol=0.01)


@pytest.mark.parametrize("time", [0.0, 0.5, 1.0])
def test_tie_is_split_equally_between_features_with_unequal_steps(time):
    """The first feature has far more steps than the second, which must not decide their order in the tie."""

    def predict(x):
        has_crossed = x[:, :2] > 2 * time if time < 1 else x[:, :2] >= 2
        return 1.0 * has_crossed.all(axis=1) + 5 * np.sin(np.pi * x[:, 0]) + x[:, 2]

    background = np.c_[np.zeros((400, 2)), np.linspace(0, 1, 400)]
    result = uig.Explainer(predict, background, **BLACK_BOX)([2.0, 2.0, 10.5])
    assert_allclose(result.values, [[0.5, 0.5, 10]], atol=0.08)


def test_rows_that_need_different_methods_are_independent():
    model = booster().fit(X, Y)

    def predict(x):
        return model.predict(x) + 300.0 * (np.abs(x[:, 0] - 5) < 0.3) * (x[:, 1] > 0) + 9.0 * (x[:, 2] + x[:, 3] > 9)

    rows = np.array([ROWS[0].round(), [6, 0.1, 0, 0, 0, 0, 0], ROWS[1].round(), [0, 0, 6, 7, 0, 1, 1]])
    explainer = uig.Explainer(predict, X[:60].round(), **BLACK_BOX)
    together = explainer(rows)
    for index, row in enumerate(rows):
        alone = explainer(row)
        assert_allclose(alone.values[0], together.values[index], atol=1e-9)
        assert_allclose(alone.integration_error[0], together.integration_error[index])


def test_count_with_binary_endpoints_is_not_a_binary_feature():
    def predict(x):
        return ((x[:, 0] > 0) + (x[:, 0] > 1.5) * 1.0) * (x[:, 1] > 0.2) + 4.0 * (x[:, 2] > 0) * (x[:, 1] > 0.2)

    assert_allclose(uig.Explainer(predict, [0.0] * 3, **BLACK_BOX)([1, 0.8, 1]).values, [[0, 1, 4]], atol=1e-9)


def test_large_error_warns_until_n_steps_is_raised():
    def predict_sinusoid(x):
        return np.sin(6 * x[:, 0] * x[:, 1]) + x[:, 0] * x[:, 1]

    with pytest.warns(RuntimeWarning, match="estimated relative error.*larger n_steps"):
        is_discontinuous = uig.Explainer(predict_sinusoid, X[:5, :2], n_steps=2, **BLACK_BOX)(ROWS[:, :2])
    assert is_discontinuous.integration_error.max() > 0.1
    fine = uig.Explainer(predict_sinusoid, X[:5, :2], n_steps=4096, **BLACK_BOX)(ROWS[:2, :2])
    assert (
        compute_relative_error(fine.values, compute_smooth_oracle(predict_sinusoid, ROWS[:2, :2], X[:5, :2], panels=32))
        < 0.01
    )


def test_peak_memory_is_bounded_in_rows_and_steps():
    def measure_peak_memory(n_rows, n_steps):
        explainer = uig.Explainer(lambda x: x[:, 0] * x[:, 1], X[:600, :5], n_steps=n_steps, **BLACK_BOX)
        tracemalloc.start()
        explainer(X[:n_rows, :5])
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    measure_peak_memory(1, 16)
    assert measure_peak_memory(6, 128) < 2 * measure_peak_memory(1, 16)


def test_unsupported_classifiers_work_with_suggested_fallback():
    machine = make_pipeline(StandardScaler(), SVC()).fit(X[:90], CLASSES[:90])
    votes = VotingClassifier([("a", LogisticRegression()), ("b", KNeighborsClassifier())]).fit(X[:90], CLASSES[:90])
    for model in machine, votes:
        with pytest.raises(TypeError, match="fallback='black_box'"):
            uig.Explainer(model, X[:3])
    quiet = {"n_steps": 16, "check_completeness": False, **BLACK_BOX}
    result = uig.Explainer(machine, X[:3], **quiet)(ROWS)
    assert_allclose(result.base_values + result.values.sum(axis=1), center_scores(machine.decision_function(ROWS)))
    result = uig.Explainer(votes, X[:3], output_scale="probability", **quiet)(ROWS)
    assert_allclose(result.base_values + result.values.sum(axis=1), np.eye(3)[votes.predict(ROWS)], atol=1e-12)


def test_clusters_are_classes_and_not_numbers():
    model = KMeans(2, n_init=1, random_state=0).fit([[0.0, 0.0], [4.0, 0.0]])
    result = uig.Explainer(model, [0.0, 0.0], output_scale="probability", **BLACK_BOX)([4.0, 1.0], model.labels_[1])
    assert_allclose(result.values, [[1, 0]])


def test_text_pipeline_is_explained_after_vectorizer():
    texts = ["red fox", "red dog"]
    model = make_pipeline(CountVectorizer(), KNeighborsRegressor(2, weights="distance")).fit(texts, [0, 1])
    with pytest.raises(ValueError, match=r"Explainer\(pipeline\[1:\]"):
        uig.Explainer(model, texts, **BLACK_BOX)
    words = model[0].transform(texts)
    assert_allclose(
        uig.Explainer(model[1:], words[:1], **BLACK_BOX)(words[1:]).values.toarray(), [[0.5, 0.5, 0]], atol=0.03
    )


def test_multilabel_outputs_are_explained_independently():
    model = KNeighborsClassifier(20).fit(X[:200], X[:200, :3] > 0)
    result = uig.Explainer(model, X[:3], output_scale="probability", n_steps=8, check_completeness=False, **BLACK_BOX)(
        ROWS
    )
    assert_allclose(
        result.base_values + result.values.sum(axis=1), np.array(model.predict_proba(ROWS))[..., 1].T, atol=1e-12
    )


def test_one_column_of_probabilities_is_that_of_the_positive_class():
    model = SimpleNamespace(predict_proba=lambda x: 1 / (1 + np.exp(-x @ [1, -2])))
    assert_allclose(uig.Explainer(model, [0.0, 0.0], **BLACK_BOX)([1.0, 1.0]).values, [[1, -2]])


def test_models_columns_are_matched_by_name():
    frame = pd.DataFrame(X[:, :3], columns=["a", "b", "c"])
    model = Ridge().fit(frame, Y)
    exact = uig.Explainer(model, frame[:5])(frame[5:9]).values
    assert_allclose(uig.Explainer(model.predict, frame.iloc[:5, ::-1], **BLACK_BOX)(frame[5:9]).values, exact)
    assert_allclose(uig.Explainer(model.predict, X[:5, :3], **BLACK_BOX)(X[5:9, :3]).values, exact)
    assert_allclose(uig.Explainer(model.predict, 0, **BLACK_BOX)(frame[:2]).values, frame[:2] * model.coef_)


INVALID_CASES = {
    "of one row": (lambda x: x[0] * x[1], "one result for each row"),
    "giving labels": (lambda x: np.where(x[:, 0] > 0, "a", "b"), "explain a score"),
    "of other rows": (lambda x: (x - x.mean(axis=0))[:, 0], "depends on the other rows"),
    "random": (lambda x: np.random.default_rng().normal(x[:, 0]), "make it repeatable"),
    "unfitted": (KNeighborsRegressor(), "call its fit"),
    "not a predictor": (object(), "Pass a function that calls it"),
}


@pytest.mark.parametrize(("model", "message"), INVALID_CASES.values(), ids=INVALID_CASES)
def test_invalid_model_error_gives_reason(model, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        uig.Explainer(model, X[:2, :2], **BLACK_BOX)(ROWS[:, :2])


def test_refit_inside_function_is_detected():
    model = RandomForestRegressor(2, max_depth=2, random_state=0).fit(X, Y)
    explainer = uig.Explainer(lambda x: model.predict(x), X[:5], **BLACK_BOX)
    model.fit(X, -Y)
    with pytest.raises(RuntimeError, match="build a new explainer"):
        explainer(ROWS)
