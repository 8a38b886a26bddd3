"""Sparse rows, text, and tables with many columns or categories."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import NMF, TruncatedSVD
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor, VotingRegressor
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.naive_bayes import MultinomialNB
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, OneHotEncoder, StandardScaler
from sklearn.svm import SVR, LinearSVC
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig
from tests.cases.raw_tables import check_steps, explain_sample, make_grades
from tests.oracle import compute_smooth_oracle

RNG = np.random.default_rng(0)
ROWS = sparse.random_array((400, 600), density=0.05, rng=RNG, format="csr")
Y = np.exp(ROWS[:, :40] @ RNG.normal(size=40) / 2)
WORDS = np.array(["good", "bad", "dull", "film", "plot", "fun", "long", "the"])
TEXTS = [" ".join(RNG.choice(WORDS, 5)) for _ in range(100)]
SENTIMENT = np.array([text.count("good") + text.count("fun") - text.count("bad") for text in TEXTS])

MODELS = {
    "linear": (Ridge(), Y),
    "classes": (LogisticRegression(), make_grades(Y, 3)),
    "log link": (PoissonRegressor(alpha=1e-3), Y),
    "calibrated": (CalibratedClassifierCV(LinearSVC(), cv=2), make_grades(Y, 2)),
    "perceptron": (MLPRegressor(hidden_layer_sizes=(4,), max_iter=5), Y),
    "kernel": (SVR(epsilon=1), Y),
    "forest": (RandomForestRegressor(3, max_depth=5), Y),
    "lightgbm": (LGBMRegressor(n_estimators=3, min_child_samples=3, verbose=-1, n_jobs=1), Y),
    "scaled and projected": (make_pipeline(MaxAbsScaler(), TruncatedSVD(3), Ridge()), Y),
    "projected before trees": (make_pipeline(TruncatedSVD(3), DecisionTreeRegressor(max_depth=3)), Y),
    "smooth vote": (VotingRegressor([("a", Ridge()), ("b", PoissonRegressor(alpha=1e-3))]), Y),
    "mixed vote": (VotingRegressor([("a", Ridge()), ("b", DecisionTreeRegressor(max_depth=3))]), Y),
}


@pytest.mark.parametrize(("model", "y"), MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("background", [0, ROWS[:3]], ids=["zero", "rows"])
def test_sparse_rows_give_the_values_of_dense_ones(model, y, background):
    model.fit(ROWS, y)
    explanation = uig.Explainer(model, background)(ROWS)
    expected = uig.Explainer(model, background.toarray() if sparse.issparse(background) else 0)(ROWS.toarray())
    assert sparse.issparse(explanation.values)
    assert_allclose(explanation.values.toarray(), expected.values, atol=1e-6)


_LINEAR = Ridge().fit(ROWS, Y)


@given(st.integers(0, 1000), st.sampled_from([0, 0.001, 0.3]), st.sampled_from([0, 0.02]))
def test_linear_model_gives_slope_times_change_at_any_density(seed, density, background_density):
    X = sparse.random_array((70, 600), density=density, rng=seed)
    background = sparse.random_array((2, 600), density=background_density, rng=seed + 1, format="csc")
    expected = (X.toarray() - background.toarray().mean(axis=0)) * _LINEAR.coef_
    assert_allclose(uig.Explainer(_LINEAR, background)(X).values.toarray(), expected, atol=1e-12)


def test_vectorizer_gives_one_value_per_word():
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TEXTS, SENTIMENT > 0)
    explanation = uig.Explainer(model, "", attribute_after="tfidfvectorizer")(pd.Series(["good film, unheard of", ""]))
    frame = explanation.to_frame()
    weights = dict(zip(explanation.feature_names, model[1].coef_[0], strict=True))
    assert list(frame.feature) == ["film", "good"]
    assert_allclose(frame.attribution, model[0].transform(["good film"]).data * [weights["film"], weights["good"]])


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([CountVectorizer(), TfidfTransformer(sublinear_tf=True)], "countvectorizer"),
        ([CountVectorizer(), TfidfTransformer()], "tfidftransformer"),
        ([FunctionTransformer(lambda texts: [t.upper() for t in texts]), TfidfVectorizer()], "tfidfvectorizer"),
        ([make_union(CountVectorizer(), TfidfVectorizer(analyzer="char"))], "featureunion"),
        ([HashingVectorizer(n_features=16, alternate_sign=False)], "hashingvectorizer"),
    ],
)
def test_steps_after_a_vectorizer_are_part_of_the_model(steps, name):
    model = make_pipeline(*steps, MultinomialNB()).fit(TEXTS, SENTIMENT > 0)
    step_count = list(model.named_steps).index(name) + 1
    columns = model[:step_count].transform(TEXTS).toarray()

    def compute_log_odds(z):
        if name == "countvectorizer":  # The library's logarithm is for integer counts.
            z = (np.minimum(z, 1) + np.log(np.maximum(z, 1))) * model[1].idf_
            z /= np.linalg.norm(z, axis=1, keepdims=True)
        return model[-1].predict_joint_log_proba(z) @ [-1, 1]

    expected = compute_smooth_oracle(compute_log_odds, columns[:4], columns[5:8])
    assert_allclose(explain_sample(model, TEXTS, attribute_after=name).values.toarray(), expected, atol=2e-3)
    assert_allclose(explain_sample(model, TEXTS).values[:, 0], expected.sum(axis=1), atol=2e-3)


@pytest.mark.parametrize("projection", ["passthrough", TruncatedSVD(2), NMF(2)])
def test_text_column_is_one_feature(projection):
    X = pd.DataFrame({"stars": RNG.normal(size=100), "review": TEXTS})
    steps = make_column_transformer((make_pipeline(TfidfVectorizer(), projection), "review"), remainder="passthrough")
    check_steps(make_pipeline(steps, GradientBoostingRegressor(n_estimators=8)).fit(X, SENTIMENT * X.stars), X)


def test_words_are_concatenated_with_other_columns():
    X = pd.DataFrame({"stars": RNG.normal(size=100), "review": TEXTS})
    steps = make_column_transformer((CountVectorizer(), "review"), remainder=StandardScaler())
    model = make_pipeline(steps, Ridge()).fit(X, SENTIMENT + X.stars)
    words = explain_sample(model, X, attribute_after="columntransformer")
    by_column = explain_sample(model, X)
    assert words.feature_names[::8] == ["countvectorizer__bad", "remainder__stars"]
    assert_allclose(np.c_[words.values[:, 8], words.values[:, :8].sum(axis=1)], by_column.values)


def test_missing_document_is_rejected():
    explainer = uig.Explainer(make_pipeline(TfidfVectorizer(), Ridge()).fit(TEXTS, SENTIMENT), "")
    with pytest.raises(ValueError, match=r"Column 'text' of X holds nan, where step 'tfidfvectorizer'.*needs text"):
        explainer(["good", None])


def measure_peak_megabytes(call):
    tracemalloc.start()
    try:
        result = call()
        return result, tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("final", [Ridge(), DecisionTreeRegressor(max_depth=4)])
def test_corpus_is_never_made_dense(final):
    X = sparse.random_array((10_000, 100_000), density=5e-4, rng=0, format="csr")
    model = final.fit(X[:500], X[:500].sum(axis=1))
    explanation, megabytes = measure_peak_megabytes(lambda: uig.Explainer(model, X[:2])(X))
    assert megabytes < 100
    assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, model.predict(X))


@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize("final", [Ridge(), DecisionTreeRegressor(max_depth=4)])
def test_ten_thousand_categories_stay_within_memory_bound(is_sparse, final):
    X = pd.DataFrame({"shop": np.arange(10_000).astype(str), "size": RNG.normal(size=10_000)})
    encoder = OneHotEncoder(categories=[list(X.shop)], sparse_output=is_sparse)
    model = make_pipeline(make_column_transformer((encoder, ["shop"]), remainder="passthrough"), final)
    model.fit(X[:200], X["size"][:200])
    explanation, megabytes = measure_peak_megabytes(lambda: uig.Explainer(model, X[:20])(X[:4000]))
    assert megabytes < 200
    assert_allclose((explanation.values.sum(axis=1) + explanation.base_values)[-99:], model.predict(X[3901:4000]))


def test_sparse_result_with_dense_background_is_rejected_early():
    model = Ridge().fit(sparse.eye_array(2, 1_000_000, format="csr"), [0, 1])
    with pytest.raises(MemoryError, match="fewer rows"):
        uig.Explainer(model, 1.0)(sparse.eye_array(1_000_000, format="csr"))
