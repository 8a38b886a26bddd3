"""`save` and `load_explainer` for tables. Loaded explainers must give the results of the original ones."""

import datetime as dt
from collections import namedtuple
from decimal import Decimal
from io import BytesIO
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost as xgb
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import unifiedig as uig
from tests.cases.records import assert_identical
from unifiedig import _binding
from unifiedig._archive import read_archive, write_archive

FIXTURES = Path(__file__).parent / "fixtures" / "version_1"
RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
Y = X[:, 0] + X[:, 1] * X[:, 2]
FRAME = pd.DataFrame({"age": X[:, 0], "town": pd.Categorical(RNG.choice(list("cab"), 200), list("cba"))})
LABELS = np.where(X[:, 0] + (FRAME["town"] == "a") > 0.5, "yes", "no")
Row = namedtuple("Row", ["a", "b", "c"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "explainer.uig"


def assert_round_trip(explainer, model, path, *arguments):
    explainer.save(path)
    loaded = uig.load_explainer(path, model)
    assert type(loaded) is type(explainer)
    assert_identical(loaded(*arguments)._record, explainer(*arguments)._record)
    return loaded


@pytest.mark.parametrize(
    "background",
    [
        0,
        X[:9],
        X[:9].astype(np.float32),
        X[0].tolist(),
        np.ma.masked_array(X[:9]),
        sparse.csr_array(X[:9]),
        sparse.coo_matrix(X[:9]),
        pl.DataFrame(X[:9]),
        {"a": X[:9, 0], "b": X[:9, 1].tolist(), "c": pd.Series(X[:9, 2])},
    ],
    ids=lambda background: type(background).__name__,
)
def test_background_keeps_its_container(background, path):
    model = LinearRegression().fit(X, Y)
    loaded = assert_round_trip(uig.Explainer(model, background), model, path, X[10:13])
    assert type(loaded.background.rows) is type(background)


@pytest.mark.parametrize("background", [sparse.lil_array(X[:9]), [Row(*row) for row in X[:9]], X[:9].view(np.matrix)])
def test_background_without_codec_is_converted(background, path):
    model = LinearRegression().fit(X, Y)
    assert_round_trip(uig.Explainer(model, background), model, path, X[10:13])


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_pipeline_with_categories_and_weights(convert, path):
    encoder = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression()).fit(FRAME, LABELS)
    weights = np.arange(20)
    explainer = uig.Explainer(model, convert(FRAME[:20]), baseline_weights=weights, output_scale="probability")
    loaded = assert_round_trip(explainer, model, path, FRAME[30:33])
    assert loaded.background.rows.equals(convert(FRAME[:20]))
    np.testing.assert_allclose(loaded.background.weights, weights / weights.sum())


def test_optional_column_types_round_trip(path):
    frame = pl.DataFrame(
        {
            "enum": pl.Series(["b", None], dtype=pl.Enum(["b", "a"])),
            "float": pl.Series([float("nan"), None], dtype=pl.Float32),
            "instant": pl.Series([1, None]).cast(pl.Datetime("ns", "Europe/Paris")),
            "date": [dt.date(2024, 1, 2), None],
            "time": [dt.time(1, 2), None],
            "duration": [dt.timedelta(3), None],
            "decimal": [Decimal("1.50"), None],
        }
    )
    table = pa.table({"text": ["a", None], "count": pa.array([1, None], pa.int8()), "flag": [True, None]})
    write_archive(path, "test", [frame, table])
    loaded_frame, loaded_table = read_archive(path, "test", list)
    assert loaded_frame.schema == frame.schema
    assert loaded_frame.equals(frame)
    assert loaded_table.equals(table)


def test_selection_is_restored_and_not_repeated(path, tmp_path, monkeypatch):
    model = xgb.XGBClassifier(n_estimators=5, enable_categorical=True).fit(FRAME, LABELS == "yes")
    explainer = uig.Explainer(model, FRAME, n_baselines=20)
    model.save_model(tmp_path / "model.ubj")
    restored_model = xgb.XGBClassifier()
    restored_model.load_model(tmp_path / "model.ubj")

    monkeypatch.delattr(_binding, "select_baselines")
    loaded = assert_round_trip(explainer, restored_model, path, FRAME[:5])
    assert loaded.background.error == explainer.background.error > 0
    assert loaded(FRAME[:5]).background_error > 0


@pytest.mark.parametrize("options", [{"categorical_features": "all"}, {"missing_values": {"age": [FRAME["age"][30]]}}])
def test_switch_options(options, path):
    model = lgb.LGBMClassifier(n_estimators=5, verbose=-1).fit(FRAME, LABELS)
    assert_round_trip(uig.Explainer(model, FRAME[:20], **options), model, path, FRAME[30:33])


def test_loss_explainer(path):
    model = lgb.LGBMClassifier(n_estimators=5, verbose=-1).fit(FRAME, LABELS)
    explainer = uig.LossExplainer(model, FRAME[:20], loss="log_loss", direction="loss_reduction")
    assert_round_trip(explainer, model, path, FRAME[30:33], LABELS[30:33])


def test_booster_from_its_own_file(path):
    model = lgb.LGBMClassifier(n_estimators=5, verbose=-1).fit(FRAME, LABELS)
    explainer = uig.Explainer(model, FRAME[:20])
    explainer.save(path)
    loaded = uig.load_explainer(path, lgb.Booster(model_str=model.booster_.model_to_string()))
    np.testing.assert_array_equal(loaded(FRAME[30:33]).values, explainer(FRAME[30:33]).values)


def test_paired_background_keeps_its_labels(path):
    frame = pd.DataFrame(X[:4], list("pqrs"), list("abc"))
    model = LinearRegression().fit(frame, Y[:4])
    assert_round_trip(uig.Explainer(model, frame, paired=True), model, path, 2 * frame[::-1])


def test_documents_and_black_box(path):
    texts = ["good film", "bad film", "good plot", "bad plot"]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [1, 0, 1, 0])
    assert_round_trip(uig.Explainer(model, texts), model, path, ["good"])

    def predict(rows):
        return rows[:, 0] * rows[:, 1]

    options = {"fallback": "black_box", "feature_names": ["a", "b", "c"], "categorical_features": ["b"], "n_steps": 4}
    assert_round_trip(uig.Explainer(predict, X[:3], **options), predict, path, X[5:7])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (LogisticRegression().fit(X[1:], LABELS[1:]), "outputs on the baselines differ"),
        (LogisticRegression().fit(X, LABELS == "yes"), "outputs are named"),
        (LogisticRegression().fit(X, np.arange(200) % 3), "have shape"),
        (LogisticRegression().fit(X[:, :2], LABELS), "the model that it was saved with"),
    ],
)
def test_other_model_is_rejected(other, message, path):
    uig.Explainer(LogisticRegression().fit(X, LABELS), X[:9]).save(path)
    with pytest.raises(ValueError, match=message):
        uig.load_explainer(path, other)


def test_changed_model_is_not_saved(path):
    model = LinearRegression().fit(X, Y)
    explainer = uig.Explainer(model, X[:9])
    model.fit(X, -Y)
    with pytest.raises(RuntimeError):
        explainer.save(path)
    assert not path.exists()


def test_invalid_files_are_rejected(path):
    model = LinearRegression().fit(X, Y)
    explainer = uig.Explainer(model, X[:9])
    explainer(X[:1]).save(path)
    with pytest.raises(ValueError, match="its kind is 'explanation'"):
        uig.load_explainer(path, model)

    explainer.save(path)
    content = read_archive(path, "explainer", dict)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="truncated"):
        uig.load_explainer(path, model)

    write_archive(path, "explainer", content | {"options": {"future_option": 1}})
    with pytest.raises(ValueError, match=r"future_option.*later version"):
        uig.load_explainer(path, model)


def create_fixture_model():
    model = LinearRegression().fit(pd.DataFrame(X, columns=list("abc")), Y)
    model.coef_ = np.array([1.0, -2.0, 0.5])
    model.intercept_ = 3.0
    return model


def test_version_1_files_open():
    """Both files were saved with the background ``np.sin(np.arange(300).reshape(100, 3) ** 2)`` or its first rows."""
    model = create_fixture_model()
    background = np.sin(np.arange(300).reshape(100, 3) ** 2)
    row = pd.DataFrame([[1.0, 2.0, 3.0]], columns=list("abc"))

    explainer = uig.load_explainer(FIXTURES / "selected.uig", model)
    explanation = explainer(row)
    assert explainer.background.rows.shape[0] <= 10
    assert explanation.background_error < 1e-6
    np.testing.assert_allclose(explanation.values, (row - background.mean(axis=0)) * model.coef_, atol=1e-6)

    loss_reduction = uig.load_explainer(FIXTURES / "loss.uig", model)(row, [1.5])
    baseline_losses = (background[:2] @ model.coef_ + model.intercept_ - 1.5) ** 2
    np.testing.assert_allclose(loss_reduction.values.sum(), np.average(baseline_losses, weights=[1, 3]))


def test_misplaced_argument_error_names_parameter(tmp_path):
    with pytest.raises(TypeError, match=r"model is the path 'model\.txt'"):
        uig.load_explainer(tmp_path / "explainer.uig", "model.txt")
    with pytest.raises(TypeError, match="path is a BytesIO"):
        uig.load_explanation(BytesIO())
