import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import unifiedig as uig
from tests.cases.records import LAYOUTS, assert_identical, create_example
from unifiedig._explanation import unwrap_explanation


def create_explanation(values=((1.0, 2.0),), **options):
    defaults = {"base_values": 0, "output_scale": "margin", "feature_names": ["a", "b"]}
    return uig.Explanation(values=values, **defaults | options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_concat_inverts_row_selection(layout):
    whole = create_example(layout)
    actual = uig.concat(whole[rows] for rows in ([2], [], [0, 1]))
    assert_identical(unwrap_explanation(actual), unwrap_explanation(whole[[2, 0, 1]]))


@pytest.mark.parametrize("convert", [np.array, sparse.coo_array])
def test_features_and_outputs_are_matched_by_name(convert):
    values = np.arange(6.0).reshape(1, 2, 3)
    first = create_explanation(convert(values), data=[[5, 6]], output_names=list("xyz"), base_values=[1, 2, 3])
    second = create_explanation(
        convert(values[:, ::-1][..., [1, 2, 0]]),
        data=[[6, 5]],
        feature_names=["b", "a"],
        output_names=list("yzx"),
        base_values=[2, 3, 1],
    )
    assert uig.concat([first, second]).to_dict() == uig.concat([first, first]).to_dict()


def test_categories_are_united():
    parts = [create_explanation(data=pd.DataFrame({"a": pd.Categorical([level]), "b": 1})) for level in "xy"]
    assert uig.concat(parts).to_frame()["data[a]"].cat.categories.tolist() == ["x", "y"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_scale": "probability"}, "'margin' and 'probability'"),
        ({"feature_names": ["a", "c"]}, "missing"),
        ({"feature_names": None}, "Only some"),
        ({"output_names": ["other"]}, "different outputs"),
        ({"base_values": pd.Series([0], ["row"])}, "index levels"),
    ],
)
def test_incompatible_explanations_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        uig.concat([create_explanation(), create_explanation(**options)])
