"""Category hashes, their tables of statistics, and the categories of a short frame."""

import json

import numpy as np
import pandas as pd
import pytest
from catboost import Pool
from numpy.testing import assert_allclose, assert_array_equal

import unifiedig as uig
from tests.cases.trees import build_catboost
from unifiedig._adapters.catboost.categories import hash_categories
from unifiedig._adapters.catboost.flatbuffers import read_serialized_model


def test_hashes_equal_those_in_exported_model(tmp_path):
    rng = np.random.default_rng(0)
    names = ["12", "-3", "a\0b", "é", "東京"]
    names += ["".join(map(chr, rng.integers(32, 127, length))) for length in range(200)]
    column = np.array(names, object)
    model = build_catboost(iterations=1).fit([["a"], ["b"]], [0, 1], cat_features=[0])
    path = tmp_path / "model.json"
    model.save_model(str(path), format="json", pool=Pool(column[:, None], cat_features=[0]))
    entries = json.loads(path.read_bytes())["features_info"]["cat_features_hash"]
    hash_by_name = {entry["value"]: entry["hash"] for entry in entries}

    expected = np.array([hash_by_name[name] for name in names], np.uint32).view(np.int32)
    assert_array_equal(hash_categories(column, 0), expected)


@pytest.mark.parametrize(
    ("categories", "dtype"),
    [
        ([False, True], bool),
        ([False, True], "category"),
        ([-1, 2**40], np.int64),
        ([3, 200], np.uint8),
        ([3, 200], "category"),
        ([b"a", b"b"], object),
        (["1", "x"], "str"),
    ],
    ids=str,
)
def test_one_row_frame_sums_to_prediction(categories, dtype):
    frame = pd.DataFrame({"size": np.arange(40) * 2**40, "kind": pd.Series(categories * 20).astype(dtype)})
    y = np.arange(40) % 2 + np.arange(40) / 40
    model = build_catboost(iterations=5, cat_features=["kind"]).fit(frame, y)
    explainer = uig.Explainer(model, frame[:20])
    for row in frame[30:31], frame[31:32]:
        explanation = explainer(row)
        assert_allclose(explanation.base_values + explanation.values.sum(), model.predict(row))


def test_corrupt_statistics_are_rejected(monkeypatch):
    """Refitting a copy causes this too, but it reads freed memory, so its result is not reproducible."""
    frame = pd.DataFrame({"kind": list("abcd") * 10})
    model = build_catboost(iterations=2, cat_features=["kind"]).fit(frame, np.arange(40) % 4)
    data = bytearray(model._serialize_model())
    key = next(iter(read_serialized_model(model).tables.values())).keys[:1].tobytes()
    data[data.index(key) + len(key)] = 200  # The row of this key, in a table of four rows.
    monkeypatch.setattr(model, "_serialize_model", lambda: bytes(data))
    with pytest.raises(ValueError, match=r"corrupt category statistics.*Fit a new instance"):
        uig.Explainer(model, frame)
