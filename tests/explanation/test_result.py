import pytest
from sklearn.linear_model import Ridge

import unifiedig as uig
from tests.cases.explanations import FRAME, ROWS, Y, build_stored_explanation


def test_repr_shows_shape_scale_and_method():
    result = uig.Explainer(Ridge().fit(FRAME, Y), FRAME)(ROWS)
    assert repr(result).startswith("Explanation(shape=(5, 4), output_scale='prediction', method='exact linear'")


def test_attributes_are_read_only():
    with pytest.raises(AttributeError, match="Cannot set 'values'"):
        build_stored_explanation().values = 0


def test_iteration_yields_single_rows():
    assert [row.to_frame().index.tolist() for row in build_stored_explanation()] == [["ann"], ["bob"]]


def test_explainer_repr_shows_model_background_and_method():
    text = repr(uig.Explainer(Ridge().fit(FRAME, Y), FRAME[:9]))
    assert text == "Explainer(model=Ridge, background=9 rows × 4, solver='exact linear' to the prediction)"
