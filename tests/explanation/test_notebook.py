from tests.cases.explanations import build_stored_explanation


def test_html_shows_values_and_escapes_text():
    html = build_stored_explanation()._repr_html_()
    assert "-3" in html
    assert "the prediction" in html
    assert "<b>" not in html
    assert "<i>" not in html
