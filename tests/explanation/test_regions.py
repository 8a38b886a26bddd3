import numpy as np
import pandas as pd
import pytest

import unifiedig as uig


@pytest.mark.parametrize("output_shape", [(), (3,)])
def test_integer_labels_sum_regions(output_shape):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2, 4, 5, *output_shape))
    data = rng.normal(size=(2, 4, 5))
    labels = rng.choice([-1, 2, 10], size=(4, 5))
    grouped = uig.Explanation(values=values, base_values=np.zeros((2, *output_shape)), data=data).group(labels)

    assert grouped.feature_names == ["-1", "2", "10"]
    for index, label in enumerate([-1, 2, 10]):
        np.testing.assert_allclose(grouped.values[:, index], values[:, labels == label].sum(axis=1))
        np.testing.assert_allclose(grouped.data[:, index], data[:, labels == label].mean(axis=1))
    assert len(grouped.top(2)) == 4 * np.prod(output_shape)


def test_series_of_labels_is_matched_by_feature_name():
    data = pd.DataFrame({"a": ["x"], "b": [1], "c": [2]})
    explanation = uig.Explanation(values=[[1.0, 2.0, 4.0]], base_values=0.0, data=data)
    assert explanation.group(pd.Series({"c": 0, "a": 1, "b": 1})).values.tolist() == [[4.0, 3.0]]


def test_invalid_labels_raise():
    explanation = uig.Explanation(values=np.ones((1, 2, 3)), base_values=0.0, data=None)
    with pytest.raises(ValueError, match=r"groups has shape \(3, 2\); expected \(2, 3\)"):
        explanation.group(np.zeros((3, 2), int))
    with pytest.raises(TypeError, match="array of integer labels"):
        explanation.group(np.zeros((2, 3)))
