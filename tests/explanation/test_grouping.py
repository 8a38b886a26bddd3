import pytest

from tests.cases.explanations import build_stored_explanation


def test_group_takes_the_index_of_its_first_member():
    result = build_stored_explanation().group({"money": ["debt", "age"]})
    assert result.feature_names == ["<b>town</b>", "money"]
    assert result.values.tolist() == [[-3, 3], [0.5, -3]]
    assert result.to_frame().loc["ann", "data[money]"] == "30, 7"


@pytest.mark.parametrize(
    ("groups", "error_type", "message"),
    [
        ({"money": ["income"]}, ValueError, "'income', which is not a feature"),
        ({"a": ["age"], "b": ["age", "debt"]}, ValueError, "more than once"),
        ({"a": []}, ValueError, "Group 'a' is empty"),
        ({"age": ["debt"]}, ValueError, "both a group and another feature"),
        ("words", ValueError, "requires an explanation of texts"),
        (["age"], TypeError, "expected a dict"),
    ],
)
def test_invalid_groups_raise(groups, error_type, message):
    with pytest.raises(error_type, match=message):
        build_stored_explanation().group(groups)
