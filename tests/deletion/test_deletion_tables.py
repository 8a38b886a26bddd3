import tracemalloc

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig
from tests.cases.deletion import FRACTIONS, assert_curve_matches, get_outputs

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 5))
Y = X[:, 0] * X[:, 1] + X[:, 2] - 2 * X[:, 3] + X[:, 4] ** 2
LABELS = np.array(["low", "mid - high", "top"])[np.digitize(Y, [0, 2])]
FRAME = pd.DataFrame(
    {
        "size": X[:, 0].astype("float32"),
        "rooms": RNG.integers(1, 6, 60),
        "town": pd.Categorical(RNG.choice(["a", "b", "c"], 60)),
        "style": RNG.choice(["old", "new"], 60),
        "has_garden": X[:, 1] > 0,
    },
    index=[f"house{index}" for index in range(60)],
)
PRICE = FRAME["size"] * FRAME.rooms + 3 * (FRAME.town == "a") + (FRAME["style"] == "old") * FRAME.has_garden


def create_oracle(predict, rows, baselines, weights=None):
    """Return the function that copies each baseline's values into one row, and averages `predict`."""

    def predict_deleted(row, indices):
        if isinstance(rows, pd.DataFrame):
            mixed = rows.iloc[[row] * len(baselines)].set_axis(baselines.index)
            mixed = mixed.assign(**{name: baselines[name] for name in rows.columns[indices]})
        else:
            mixed = np.tile(rows[row], (len(baselines), 1))
            mixed[:, indices] = baselines[:, indices]
        return np.average(predict(mixed), weights=weights)

    return predict_deleted


def assert_matches_predict(explainer, rows, oracle, **arguments):
    explanation = explainer(rows, **arguments)
    curve = explainer.compute_deletion_curve(rows, explanation, FRACTIONS, offset=arguments.get("offset"))
    values = explanation.values
    assert_curve_matches(curve, values.toarray() if sparse.issparse(values) else values, oracle)


def fit_quadratic():
    return make_pipeline(PolynomialFeatures(), Ridge()).fit(X, Y)


def fit_raw_pipeline():
    steps = make_column_transformer((OneHotEncoder(), ["town", "style"]), remainder=StandardScaler())
    return make_pipeline(steps, DecisionTreeRegressor(random_state=0)).fit(FRAME, PRICE)


def test_weighted_background():
    model = fit_quadratic()
    explainer = uig.Explainer(model, X[10:14], baseline_weights=[1, 0, 2, 5])
    assert_matches_predict(explainer, X[:3], create_oracle(model.predict, X, X[10:14], [1, 0, 2, 5]))


def test_selected_baselines():
    model = fit_quadratic()
    explainer = uig.Explainer(model, X, n_baselines=20)
    background = explainer.background
    assert_matches_predict(explainer, X[:2], create_oracle(model.predict, X, background.rows, background.weights))


def test_baselines_paired_by_label_with_unequal_counts():
    model = fit_raw_pipeline()
    rows = FRAME[:3]
    background = FRAME[10:16].set_axis(rows.index[[2, 0, 1, 2, 0, 2]])

    def predict_deleted(row, indices):
        baselines = background.loc[[rows.index[row]]].reset_index(drop=True)
        return create_oracle(model.predict, rows, baselines)(row, indices)

    assert_matches_predict(uig.Explainer(model, background, paired=True), rows, predict_deleted)


def test_raw_pipeline_matches_rows_and_columns_by_label():
    model = fit_raw_pipeline()
    explainer = uig.Explainer(model, FRAME[10:14])
    explanation = explainer(FRAME[:4])
    rows = FRAME.iloc[[2, 0], [3, 0, 4, 2, 1]]
    curve = explainer.compute_deletion_curve(rows, explanation, FRACTIONS)

    assert list(curve.columns) == ["row", "order", "fraction", "output"]
    assert curve.row.unique().tolist() == ["house2", "house0"]
    assert curve.order.unique().tolist() == ["largest", "smallest", "random"]
    assert curve.fraction[:5].tolist() == FRACTIONS
    oracle = create_oracle(model.predict, FRAME.iloc[[2, 0]], FRAME[10:14])
    assert_curve_matches(curve, explanation.values[[2, 0]], oracle)


def test_polars_frame():
    model = fit_raw_pipeline()
    frame = pl.from_pandas(FRAME)
    oracle = create_oracle(model.predict, FRAME, FRAME[10:14])
    assert_matches_predict(uig.Explainer(model, frame[10:14]), frame[:2], oracle)


@pytest.mark.parametrize(
    "model",
    [
        lightgbm.LGBMRegressor(n_estimators=5, min_child_samples=2, min_data_per_group=2, verbose=-1),
        xgboost.XGBRegressor(n_estimators=5, enable_categorical=True),
    ],
    ids=["lightgbm", "xgboost"],
)
def test_booster_with_missing_values_and_categories_that_x_lacks(model):
    frame = FRAME.drop(columns="style").assign(size=FRAME["size"].mask(np.arange(60) % 4 == 0))
    model.fit(frame, PRICE)
    rows = frame[frame.town == "c"][:2]
    reduced_rows = rows.assign(town=rows.town.cat.remove_unused_categories())
    oracle = create_oracle(model.predict, rows, frame[10:16])
    assert_matches_predict(uig.Explainer(model, frame[10:16]), reduced_rows, oracle)


def test_black_box_receives_the_dtypes_of_x():
    received_dtypes = []

    def predict(frame):
        received_dtypes.append(frame.dtypes)
        return frame["size"] * frame.rooms + (frame.town == "a") * frame.has_garden + (frame["style"] == "old")

    explainer = uig.Explainer(predict, FRAME[10:14], fallback="black_box")
    explanation = explainer(FRAME[:3])
    curve = explainer.compute_deletion_curve(FRAME[:3], explanation, FRACTIONS)
    pd.testing.assert_series_equal(received_dtypes[-1], FRAME.dtypes)
    assert_curve_matches(curve, explanation.values, create_oracle(predict, FRAME, FRAME[10:14]))


def test_integer_rows_against_a_fractional_baseline():
    model = fit_quadratic()
    rows = (3 * X[:2]).astype(int)
    baseline = np.full((1, 5), 0.5)
    assert_matches_predict(uig.Explainer(model, baseline), rows, create_oracle(model.predict, rows + 0.0, baseline))


@pytest.mark.parametrize("model", [Ridge(), xgboost.XGBRegressor(n_estimators=5)], ids=["ridge", "xgboost"])
def test_sparse_rows(model):
    dense = np.where(X > 0, X, 0)
    matrix = sparse.csr_array(dense)
    model.fit(matrix, Y)
    oracle = create_oracle(lambda rows: model.predict(sparse.csr_array(rows)), dense, dense[10:14])
    assert_matches_predict(uig.Explainer(model, matrix[10:14]), matrix[:3], oracle)


def test_documents_lose_terms():
    texts = ["good fine film", "bad dull film", "good plot", "dull bad plot twist"]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [1, 0, 1, 0])
    terms = model[0].transform(texts).toarray()
    oracle = create_oracle(model[1].decision_function, terms, terms[2:])
    assert_matches_predict(uig.Explainer(model, texts[2:], attribute_after="tfidfvectorizer"), texts[:2], oracle)


def test_offset_stays_fixed():
    model = xgboost.XGBRegressor(n_estimators=5, objective="count:poisson").fit(X, np.abs(Y), base_margin=X[:, 0])

    def predict_deleted(row, indices):
        oracle = create_oracle(lambda rows: model.predict(rows, base_margin=np.full(4, X[row, 0])), X, X[10:14])
        return oracle(row, indices)

    explainer = uig.Explainer(model, X[10:14])
    assert_matches_predict(explainer, X[:2], predict_deleted, offset=X[:2, 0])
    with pytest.raises(ValueError, match="with the same X and offset"):
        explainer.compute_deletion_curve(X[:2], explainer(X[:2], offset=X[:2, 0]))


@pytest.mark.parametrize(
    ("scale", "target", "versus"),
    [("probability", "predicted", None), ("auto", "mid - high", None), ("auto", "mid - high", "low")],
)
def test_target_and_scale_are_those_explained(scale, target, versus):
    model = LogisticRegression().fit(X, LABELS)
    classes = list(model.classes_)

    def predict_deleted(row, indices):
        index = classes.index(model.predict(X[[row]])[0] if target == "predicted" else target)

        def predict(rows):
            if scale == "probability":
                return model.predict_proba(rows)[:, index]
            scores = model.decision_function(rows)
            return scores[:, index] - (scores[:, classes.index(versus)] if versus else scores.mean(axis=1))

        return create_oracle(predict, X, X[10:14])(row, indices)

    explainer = uig.Explainer(model, X[10:14], output_scale=scale)
    assert_matches_predict(explainer, X[:6], predict_deleted, target=target, versus=versus)


def test_constructed_explanation_supplies_another_ranking():
    model = LogisticRegression().fit(X, Y > 0)
    explanation = uig.Explanation(values=X[20:22], base_values=0)
    curve = uig.Explainer(model, X[10:14]).compute_deletion_curve(X[:2], explanation, FRACTIONS)
    assert_curve_matches(curve, X[20:22], create_oracle(model.decision_function, X, X[10:14]))


def test_random_order_is_nested_and_independent_of_other_rows():
    model = LinearRegression().fit(X, X @ 2.0 ** np.arange(5))
    explainer = uig.Explainer(model, 0)
    scales = np.arange(1.0, 9.0)[:, None]
    rows = scales * np.ones(5)

    def compute_random_curves(rows, **arguments):
        curve = explainer.compute_deletion_curve(rows, explainer(rows), np.arange(6) / 5, **arguments)
        return get_outputs(curve, 6)[:, 2]

    curves = compute_random_curves(rows)
    steps = (-np.diff(curves) / scales).round(6)
    np.testing.assert_array_equal(np.sort(steps), np.tile(2 ** np.arange(5), (8, 1)))
    assert len(np.unique(steps, axis=0)) > 4
    np.testing.assert_allclose(compute_random_curves(rows[5:]), curves[5:], atol=1e-9)
    assert not np.allclose(compute_random_curves(rows, seed=1), curves)


def test_memory_does_not_grow_with_the_fraction_count():
    rows = np.random.default_rng(0).normal(size=(40, 2000))
    explainer = uig.Explainer(Ridge().fit(rows, rows[:, 0]), rows)
    explanation = explainer(rows[:1])
    peaks = []
    for fraction_count in 21, 201:
        tracemalloc.start()
        explainer.compute_deletion_curve(rows[:1], explanation, np.linspace(0, 1, fraction_count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_fractions_with_equal_counts_share_an_evaluation():
    row_counts = []

    def predict(rows):
        row_counts.append(len(rows))
        return rows.sum(axis=1)

    explainer = uig.Explainer(predict, X[10:14], fallback="black_box")
    explanation = explainer(X[:2])
    totals = []
    for fraction_count in 6, 1000:
        row_counts.clear()
        explainer.compute_deletion_curve(X[:2], explanation, np.linspace(0, 1, fraction_count))
        totals.append(sum(row_counts))
    assert totals[0] == totals[1]


@pytest.mark.parametrize("fractions", [[], 0.5, [-0.1], [0, 50], [np.nan], ["0.5"]])
def test_invalid_fractions_are_rejected(fractions):
    explainer = uig.Explainer(Ridge().fit(X, Y), 0)
    with pytest.raises(ValueError, match="fractions must be"):
        explainer.compute_deletion_curve(X[:2], explainer(X[:2]), fractions)


def test_mismatched_explanations_are_rejected():
    model = LogisticRegression().fit(X, LABELS)
    explainer = uig.Explainer(model, X[10:14])
    explanation = explainer(X[:2], target="low")
    cases = {
        "has 2 rows, but X has 3": (X[:3], explanation),
        "The output at row 0 of X": (X[2:4], explanation),
        "at the baselines of row 0": (X[:2], uig.Explainer(model, 0)(X[:2], target="low")),
        "ranked by one output": (X[:2], explainer(X[:2])),
        "has output_scale 'probability'": (X[:2], uig.Explainer(model, 0, output_scale="probability")(X[:2], "low")),
        "grouped features": (X[:2], explanation.group({"first": [0, 1]})),
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            explainer.compute_deletion_curve(*arguments)
    with pytest.raises(TypeError, match="must be an Explanation"):
        explainer.compute_deletion_curve(X[:2], explanation.values)
