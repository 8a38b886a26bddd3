import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.cases.explanations import DELTAS, ROWS, fit_classifier


def test_target_selects_one_centered_class_for_each_row():
    model, explainer = fit_classifier(["a", "b", "c"])
    all_classes = explainer(ROWS)
    assert_allclose(all_classes.values.sum(axis=2), 0, atol=1e-12)
    predicted = model.predict(ROWS)
    for target, expected_labels in [("b", ["b"] * 5), (list("cabca"), list("cabca")), ("predicted", predicted)]:
        class_indices = np.searchsorted(model.classes_, expected_labels)
        result = explainer(ROWS, target=target)
        assert_allclose(result.values, all_classes.values[range(5), :, class_indices], atol=1e-12)
        assert_allclose(result.base_values, all_classes.base_values[range(5), class_indices], atol=1e-12)
        assert result[3].output_names == [expected_labels[3]]
    assert explainer(ROWS[:1], target="predicted").to_frame()["target"].tolist() == [predicted[0]]
    with pytest.raises(ValueError, match="one entry for each row"):
        explainer(ROWS, target=["a", "b"])


def test_binary_target_gives_the_margin_toward_that_class():
    model, explainer = fit_classifier(["no", "yes"])
    assert_allclose(explainer(ROWS, target="yes").values, DELTAS * model.coef_, atol=1e-12)
    assert_allclose(explainer(ROWS, target="no").values, -DELTAS * model.coef_, atol=1e-12)
