import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import unifiedig as uig
from tests.cases.records import LAYOUTS, assert_identical, create_example
from unifiedig._archive import read_archive, write_archive
from unifiedig._explanation import unwrap_explanation

FIXTURES = Path(__file__).parent / "fixtures" / "version_1"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_version_1_files_load(layout):
    actual = uig.load_explanation(FIXTURES / f"{layout}.uig")
    assert_identical(unwrap_explanation(actual), unwrap_explanation(create_example(layout)))


@pytest.mark.parametrize("rows", [[], [2, 0], [0, 1, 2]])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_round_trip(layout, rows, tmp_path):
    expected = create_example(layout)[rows]
    expected.save(tmp_path / "result.uig")
    assert_identical(unwrap_explanation(uig.load_explanation(tmp_path / "result.uig")), unwrap_explanation(expected))


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, sparse.csr_matrix])
def test_model_explanations_round_trip(convert, tmp_path):
    X = convert(np.random.default_rng(0).normal(size=(12, 3)))
    model = LogisticRegression().fit(X, np.tile(["a", "b", "c"], 4))
    expected = uig.Explainer(model, X, standard_error=True)(X)
    expected.save(tmp_path / "result.uig")
    actual = uig.load_explanation(str(tmp_path / "result.uig"))
    assert_identical(unwrap_explanation(actual), unwrap_explanation(expected))
    assert actual.contrast("a", "c").to_dict() == expected.contrast("a", "c").to_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout_type": "other"}, "layout 'other', from a later version"),
        ({"other": 1}, r"fields \['other'\], from a later version"),
        ({"base_values": np.zeros(2)}, r"\[3\] rows; expected 2"),
    ],
)
def test_unknown_or_inconsistent_content_is_rejected(change, message, tmp_path):
    content = read_archive(FIXTURES / "dense.uig", "explanation", dict)
    write_archive(tmp_path / "result.uig", "explanation", content | change)
    with pytest.raises(ValueError, match=message):
        uig.load_explanation(tmp_path / "result.uig")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_to_dict_is_strict_json(layout):
    result = create_example(layout).to_dict()
    assert_identical(json.loads(json.dumps(result, allow_nan=False)), result)


def test_to_dict_values():
    assert create_example("dense")[1:].to_dict() == {
        "output_scale": "margin",
        "feature_names": ["job", "age", "city", "income"],
        "output_names": ["bad"],
        "base_values": [-0.25, 0.0],
        "values": [[0.5, -0.5, -0.25, 0.0], [0.25, 0.5, -0.5, -0.25]],
        "data": [[None, None, None, None], ["a", 50, "", "Infinity"]],
    }
    assert_identical(create_example("dense")[0].to_dict()["data"], [["b", 30, "Zürich", 1.5]])
    dates = np.array([["2024-01-02", "NaT"]], "datetime64[ns]")
    result = uig.Explanation(values=[[1, 2]], base_values=0, data=dates).to_dict()
    assert result["data"] == [["2024-01-02T00:00:00", None]]


def test_constructor_does_not_assume_a_scale():
    explanation = uig.Explanation(values=[[1.0]], base_values=0)
    assert explanation.output_scale == "unknown"
    with pytest.raises(ValueError, match="Pass output_scale"):
        explanation - explanation
    explanation = uig.Explanation(values=[[1.0]], base_values=0, output_scale="margin")
    assert (explanation + explanation).values.tolist() == [[2.0]]
