from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.cases.explanations import build_explanation, draw_values
from unifiedig._explanation import unwrap_explanation, wrap_record
from unifiedig._explanation.layouts.ragged import pack_rows
from unifiedig._explanation.per_token import apply_resolved_outputs
from unifiedig._ir.outputs import ResolvedOutputs

VALUES = draw_values((3,))


@pytest.fixture(params=[True, False], ids=["shared_tokens", "tokens_per_row"])
def case(request):
    """Return a per-token explanation, and the expected values and output tokens of each row."""
    tokens = [["so", "so", "on"]] * 3 if request.param else [["so", "so", "on"], ["on"], ["go", "on"]]
    values = [row[:, : len(row_tokens)] for row, row_tokens in zip(VALUES, tokens, strict=True)]
    record = unwrap_explanation(build_explanation("ragged", VALUES))
    record = replace(record, layout=replace(record.layout, values=pack_rows(values), standard_error=None))
    outputs = ResolvedOutputs("log_probability", tokens, is_shared=request.param, per_token=True)
    return wrap_record(apply_resolved_outputs(record, outputs)), values, tokens


def test_frame_has_one_row_for_each_token_pair(case):
    explanation, values, tokens = case
    frame = explanation.to_frame()
    assert_allclose(frame["attribution"], np.concatenate([row.ravel() for row in values]))
    assert frame["target"].tolist() == [token for row_tokens in tokens for token in row_tokens * 4]


def test_top_ranks_each_output_token_separately(case):
    explanation, values, tokens = case
    top = explanation.top(1)
    assert top["output"].tolist() == [token for row_tokens in tokens for token in row_tokens]
    assert_allclose(top["attribution"].abs(), np.concatenate([np.abs(row).max(axis=0) for row in values]))


def test_importance_sums_over_output_tokens(case):
    explanation, values, _ = case
    assert_allclose(explanation.importance().sort_index(), np.abs([row.sum(axis=1) for row in values]).mean(axis=0))


def test_empty_selection_keeps_the_columns(case):
    explanation = case[0]
    assert list(explanation[:0].to_frame()) == list(explanation.to_frame())
    assert list(explanation[:0].top(1)) == list(explanation.top(1))
    assert explanation[:0].max_abs_completeness_error == 0
