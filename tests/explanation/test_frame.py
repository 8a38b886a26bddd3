import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import unifiedig as uig
from tests.cases.data import NAMES
from tests.cases.explanations import FRAME, ROWS, Y, fit_classifier


def test_frame_has_attributions_base_value_error_and_data():
    model = Ridge().fit(FRAME, Y)
    frame = uig.Explainer(model, FRAME)(ROWS).to_frame()
    assert list(frame) == [*NAMES, "base_value", "completeness_error", *(f"data[{name}]" for name in NAMES)]
    assert_allclose(frame.iloc[:, :6].sum(axis=1), model.predict(ROWS))
    pd.testing.assert_frame_equal(frame.iloc[:, 6:].set_axis(NAMES, axis=1), ROWS)


def test_frame_preserves_dtypes_and_large_integers():
    rows = ROWS.astype({"is_new": bool}).assign(weights=2**60 + 1)
    frame = uig.Explainer(Ridge().fit(FRAME, Y), FRAME)(rows).to_frame()
    pd.testing.assert_frame_equal(frame.iloc[:, 6:].set_axis(NAMES, axis=1), rows)


def test_frame_has_a_column_for_each_class():
    result = fit_classifier(["a", "b", "c"])[1](ROWS)
    frame = result.to_frame(data=False)
    assert_array_equal(frame["rows[c]"], result.values[:, 1, 2])
    assert_array_equal(frame["base_value[b]"], result.base_values[:, 1])


def test_feature_named_base_value_keeps_its_column():
    renamed = FRAME.rename(columns={"age": "base_value"})
    result = uig.Explainer(Ridge().fit(renamed, Y), renamed)(renamed)
    assert_array_equal(result.to_frame()[["base_value", "base_value_"]].T, [result.values[:, 0], result.base_values])


def test_editing_the_frame_leaves_the_explanation_unchanged():
    result = uig.Explanation(values=[[1.0, 2.0]], base_values=3, data=[[4.0, 5.0]])
    frame = result.to_frame()
    frame.iloc[:] = 0
    assert result.to_frame().drop(columns="completeness_error").to_numpy().tolist() == [[1, 2, 3, 4, 5]]
