"""`n_baselines` and `explainer.background`, against the values of the whole background."""

import pickle
import re
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.multioutput import MultiOutputClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import unifiedig as uig
from tests.oracle import compute_relative_error

pytestmark = pytest.mark.filterwarnings("error:n_baselines", "ignore:With n_baselines")

rng = np.random.default_rng(0)
X = rng.normal(size=(330, 5))
Y = X @ [2, -1, 1, 0.5, 0] + X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + rng.normal(size=len(X)) / 2
BACKGROUND, ROWS = X[:300], X[300:]
FRAME = pd.DataFrame(X, columns=list("abcde")).assign(town=rng.choice(["Ely", "Rye", "Wem"], len(X)))
SMALL = {"n_estimators": 15, "num_leaves": 8, "verbose": -1, "n_jobs": 1}


def make_classes(count):
    return np.digitize(Y, np.quantile(Y, np.arange(1, count) / count))


def check_selection(model, background, rows, *call_arguments, size=16, kind=uig.Explainer, weights=None, **options):
    """Check that the selection preserves base values, beats random samples and estimates its error."""
    reference = kind(model, background, baseline_weights=weights, **options)(rows, *call_arguments)
    explainer = kind(model, background, baseline_weights=weights, n_baselines=size, **options)
    result = explainer(rows, *call_arguments)
    selected = explainer.background
    assert type(selected.rows) is type(background)
    assert np.shape(selected.rows)[0] == len(selected.weights) == size
    assert selected.weights.min() > 0
    assert selected.weights.sum() == pytest.approx(1)
    np.testing.assert_allclose(result.base_values, reference.base_values, rtol=1e-7, atol=1e-7)
    assert compute_relative_error(kind(model, selected, **options)(rows, *call_arguments).values, result.values) < 1e-9

    count = np.shape(background)[0]
    draws = np.random.default_rng(1).choice(count, (5, size), p=None if weights is None else weights / weights.sum())
    samples = [kind(model, background, baseline_weights=np.bincount(d, minlength=count), **options) for d in draws]
    error = compute_relative_error(result.values, reference.values)
    assert error < np.mean(
        [compute_relative_error(sample(rows, *call_arguments).values, reference.values) for sample in samples]
    )
    assert error / 2 - 1e-4 < selected.error < 2 * error + 1e-4
    assert error / 2 - 1e-4 < result.background_error < 2.5 * error + 1e-4
    assert reference.background_error is None
    return error


@pytest.fixture(scope="module")
def booster():
    return LGBMRegressor(**SMALL).fit(X, Y)


@pytest.mark.parametrize(
    "model",
    [
        LGBMRegressor(**SMALL),
        MLPRegressor(hidden_layer_sizes=(8,), random_state=0),
        MLPRegressor(hidden_layer_sizes=(6, 6), activation="tanh", random_state=0),
    ],
    ids=["trees", "relu", "tanh"],
)
def test_sixteen_selected_baselines_approximate_full_background(model):
    assert check_selection(model.fit(X, Y), BACKGROUND, ROWS) < 0.07


def test_selection_is_exact_for_linear_model():
    assert check_selection(LinearRegression().fit(X, Y), BACKGROUND, ROWS) < 1e-4


@pytest.mark.parametrize("scale", ["auto", "probability", "log_probability"])
@pytest.mark.parametrize("count", [2, 4])
def test_every_class_keeps_its_base_value_on_every_scale(count, scale):
    model = LGBMClassifier(**SMALL).fit(X, make_classes(count))
    check_selection(model, BACKGROUND[:150], ROWS, output_scale=scale)
    base_values = [
        uig.Explainer(model, BACKGROUND[:50], output_scale=scale, n_baselines=size)(ROWS, target=0).base_values
        for size in (8, None)
    ]
    np.testing.assert_allclose(*base_values, atol=1e-9)


@pytest.mark.parametrize("scale", ["auto", "margin"])
def test_regressor_with_a_link(scale):
    check_selection(PoissonRegressor().fit(X, np.exp(Y / 4)), BACKGROUND, ROWS, output_scale=scale)


def test_loss_keeps_its_base_value_for_every_label(booster):
    check_selection(booster, BACKGROUND, ROWS, Y[300:], kind=uig.LossExplainer)
    labels = np.array(["low", "middle", "high"])[make_classes(3)]
    for model in LogisticRegression(), RandomForestClassifier(5, max_depth=3, random_state=0):
        options = {"kind": uig.LossExplainer, "loss": "log_loss", "probability_floor": 1e-3}
        check_selection(model.fit(X, labels), BACKGROUND[:150], ROWS, labels[300:], **options)
    indicators = np.c_[Y > 0, X[:, 3] > 0]
    model = MultiOutputClassifier(LogisticRegression()).fit(X, indicators)
    check_selection(model, BACKGROUND[:150], ROWS, indicators[300:], kind=uig.LossExplainer, loss="log_loss")
    check_selection(model, BACKGROUND[:150], ROWS, output_scale="probability")


def test_offset_keeps_the_whole_backgrounds_base_values():
    model = LGBMRegressor(objective="poisson", **SMALL).fit(X, np.exp(Y / 4))
    selected, reference = (
        uig.Explainer(model, BACKGROUND[:60], n_baselines=k)(ROWS, offset=ROWS[:, 4]) for k in (8, None)
    )
    np.testing.assert_allclose(selected.base_values, reference.base_values)


def test_weights_count_and_a_row_without_weight_is_never_read(booster):
    weights = np.exp(BACKGROUND[:, 0]) * (BACKGROUND[:, 1] > -1)
    check_selection(booster, np.where(weights[:, None] > 0, BACKGROUND, np.inf), ROWS, weights=weights)
    few = uig.Explainer(booster, BACKGROUND, baseline_weights=np.arange(300) < 3, n_baselines=5).background
    np.testing.assert_array_equal(few.rows, BACKGROUND[:3])
    assert few.error == 0


@pytest.mark.parametrize("form", [pd.DataFrame, lambda frame: pl.DataFrame(frame.to_dict("list"))])
def test_raw_frames_keep_their_container_type(form):
    encoder = make_column_transformer((OneHotEncoder(), ["town"]), remainder=StandardScaler())
    model = make_pipeline(encoder, LGBMRegressor(**SMALL)).fit(FRAME, Y + 2 * (FRAME["town"] == "Rye"))
    check_selection(model, form(FRAME.iloc[:300, ::-1]), FRAME[300:])


def test_selected_baselines_keep_index_labels():
    frame = FRAME.astype({"town": "category"}).set_axis(FRAME.index * 2)
    frame = frame.assign(a=frame["a"].mask(frame["e"] > 1))
    rows = uig.Explainer(LGBMRegressor(**SMALL).fit(frame, Y), frame, n_baselines=8).background.rows
    pd.testing.assert_frame_equal(rows, frame.loc[rows.index])


@pytest.mark.parametrize("form", ["records", "list"])
def test_records_and_dicts_match_frame_selection(form):
    frame = FRAME.iloc[:60, :5]
    model = LGBMRegressor(**SMALL).fit(FRAME.iloc[:, :5], Y)
    expected = uig.Explainer(model, frame, n_baselines=8).background.rows
    assert uig.Explainer(model, frame.to_dict(form), n_baselines=8).background.rows == expected.to_dict(form)


@pytest.mark.parametrize("scale", ["auto", "probability"])
def test_sparse_rows_and_documents(scale):
    rng = np.random.default_rng(0)
    chances = 1 / np.arange(1, 401)
    texts = [" ".join(f"w{k}" for k in rng.choice(400, 12, p=chances / chances.sum())) for _ in range(230)]
    labels = ["w1 " in text for text in texts]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, labels)
    counts = sparse.csr_array(model[0].transform(texts))
    check_selection(model[1], counts[:200], counts[200:], output_scale=scale)
    check_selection(model, texts[:200], texts[200:], output_scale=scale, attribute_after="tfidfvectorizer")


def test_subsampling_preserves_mean_dominated_by_one_row():
    background = np.random.default_rng(1).normal(size=(20_000, 5))
    model = PoissonRegressor().fit(X, np.exp(Y / 4))
    assert check_selection(model, background, ROWS, size=30) < 0.02
    background[777] = 14 * model.coef_ / (model.coef_ @ model.coef_)
    base_values = uig.Explainer(model, background, n_baselines=8)(ROWS).base_values
    np.testing.assert_allclose(base_values, model.predict(background).mean())


def test_memory_is_independent_of_background_size():
    model = LinearRegression().fit(np.tile(X, 8), Y)

    def measure_peak_bytes(count):
        background = np.random.default_rng(0).normal(size=(count, 40))
        tracemalloc.start()
        uig.Explainer(model, background, n_baselines=8)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1000)  # The first call imports the adapter.
    assert measure_peak_bytes(200_000) - measure_peak_bytes(60_000) < 140_000 * 40 * 8 / 5


def test_selection_is_deterministic_and_picklable(booster):
    first, second = (uig.Explainer(booster, BACKGROUND, n_baselines=8, n_jobs=jobs) for jobs in (1, 2))
    restored = pickle.loads(pickle.dumps(first))
    for other in second, restored:
        np.testing.assert_allclose(other(ROWS).values, first(ROWS).values, atol=1e-9)
        assert other.background.error == pytest.approx(first.background.error)
        assert other(ROWS).background_error == pytest.approx(first(ROWS).background_error)
    assert first.background.error > 0
    assert "background=8 rows" in repr(first)


def test_too_few_baselines_warning_suggests_sufficient_count():
    model = LogisticRegression().fit(X, make_classes(5))
    with pytest.warns(UserWarning, match="too few rows") as caught:
        explainer = uig.Explainer(model, BACKGROUND, n_baselines=2, output_scale="probability")
    assert caught[0].filename == __file__
    assert abs(explainer(ROWS).completeness_error).max() < 1e-6
    enough = int(re.search(r"n_baselines=(\d+) or more", str(caught[0].message))[1])
    for size in 5, enough:
        result = uig.Explainer(model, BACKGROUND, n_baselines=size, output_scale="probability")(ROWS[:1])
        np.testing.assert_allclose(result.base_values[0], model.predict_proba(BACKGROUND).mean(axis=0))


@pytest.mark.parametrize("background", [BACKGROUND[:1].repeat(40, axis=0), BACKGROUND[:3].repeat(9, axis=0), X[:5]])
def test_repeated_and_few_rows(booster, background):
    selected = uig.Explainer(booster, background, n_baselines=4)(ROWS)
    reference = uig.Explainer(booster, background)(ROWS)
    np.testing.assert_allclose(selected.base_values, reference.base_values)
    assert compute_relative_error(selected.values, reference.values) < (0.2 if len(background) == 5 else 1e-3)


def test_invalid_row_error_names_background():
    background = np.random.default_rng(0).normal(size=(9000, 5))
    background[-1, 3] = np.nan
    with pytest.raises(ValueError, match="Column 3 of background"):
        uig.Explainer(LinearRegression().fit(X, Y), background, n_baselines=8)


@pytest.mark.parametrize(("background", "count"), [(0, 1), (X[0], 1), (X[:4], 4), (X[:4].tolist(), 4)])
@pytest.mark.parametrize("size", [None, 4])
def test_background_without_selection(booster, background, count, size):
    explainer = uig.Explainer(booster, background, n_baselines=size)
    kept = explainer.background
    assert type(kept.rows) is type(background)
    np.testing.assert_array_equal(kept.rows, background)
    np.testing.assert_allclose(kept.weights, np.full(count, 1 / count))
    assert kept.error == 0
    np.testing.assert_array_equal(uig.Explainer(booster, kept)(ROWS).values, explainer(ROWS).values)


@pytest.mark.parametrize("form", [np.array, pd.DataFrame])
def test_background_is_copied_on_input_and_output(booster, form):
    user_background = form(BACKGROUND[:3].copy())
    explainer = uig.Explainer(booster, user_background, baseline_weights=[2, 1, 1])
    user_background[:] = 0
    taken = explainer.background
    rows = taken.rows
    rows[:] = 0
    taken.weights[:] = 0
    np.testing.assert_array_equal(explainer.background.rows, BACKGROUND[:3])
    np.testing.assert_allclose(explainer.background.weights, [0.5, 0.25, 0.25])


def test_paired_background_is_reusable(booster):
    explainer = uig.Explainer(booster, BACKGROUND[:60].reshape(30, 2, 5), paired=True)
    again = uig.Explainer(booster, explainer.background, paired=True)
    np.testing.assert_array_equal(again(ROWS).values, explainer(ROWS).values)


def test_black_box_on_a_raw_frame():
    def score(rows):
        return np.sin(rows["a"]) * rows["b"] + (rows["town"] == "Rye") * rows["c"]

    frame = FRAME[["a", "b", "c", "town"]]
    # The default integration error of about 2% would hide the smaller error of the selection.
    check_selection(score, frame[:60], frame[300:], size=8, fallback="black_box", n_steps=128)


@pytest.mark.parametrize("size", [16, 100])
def test_background_error_is_estimated_for_rows_unlike_the_background(size):
    data = np.random.default_rng(0).normal(size=(3000, 8))
    is_treated = np.arange(len(data)) % 2 == 1
    data[:, 7] = is_treated
    y = np.where(is_treated, 3 * data[:, 5] * data[:, 6] + 2 * np.sin(3 * data[:, 5]), data[:, 0])
    model = LGBMRegressor(**SMALL).fit(data, y)
    background = data[~is_treated]
    rows = data[is_treated][:40]

    result = uig.Explainer(model, background, n_baselines=size)(rows)

    error = compute_relative_error(result.values, uig.Explainer(model, background)(rows).values)
    assert error / 2 < result.background_error < 2 * error


def test_large_background_error_warns_at_the_callers_line():
    rng = np.random.default_rng(0)
    counts = sparse.random_array((600, 300), density=0.03, format="csr", rng=rng)
    model = RandomForestClassifier(5, random_state=0).fit(counts, rng.random(600) > 0.5)
    explainer = uig.Explainer(model, counts, n_baselines=8, output_scale="probability")

    with pytest.warns(UserWarning, match="Increase n_baselines") as caught:
        result = explainer(counts[:20], target="predicted")

    expected = uig.Explainer(model, counts, output_scale="probability")(counts[:20], target="predicted")
    error = compute_relative_error(result.values.toarray(), expected.values.toarray())
    assert 0.2 < error / 2 < result.background_error < 2 * error
    assert caught[0].filename == __file__
