"""Model files that older releases saved, loaded by the current ones. `saved_models/generate.py` made them."""

import json
from functools import partial
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pytest
import xgboost
from numpy.testing import assert_allclose

from tests.adapters.saved_models.generate import make_table
from tests.cases.trees import BASELINES, ROWS, WEIGHTS, check_values
from tests.oracle import center_scores

DIRECTORY = Path(__file__).parent / "saved_models"
FILES = [
    f"{scores.parent.name}/{name}"
    for scores in sorted(DIRECTORY.glob("*/raw_scores.json"))
    for name in json.loads(scores.read_text())
]


def load_model(path):
    """Return the model, and the function that gives its raw scores."""
    if path.parent.name.startswith("xgboost"):
        booster = xgboost.Booster(model_file=path)
        return booster, partial(booster.inplace_predict, predict_type="margin")
    if path.parent.name.startswith("lightgbm"):
        booster = lightgbm.Booster(model_file=path)
        return booster, partial(booster.predict, raw_score=True)
    model = catboost.CatBoost().load_model(str(path))
    return model, partial(model.predict, prediction_type="RawFormulaVal")


@pytest.mark.filterwarnings("ignore:.*booster=dart")
@pytest.mark.parametrize("name", FILES)
def test_saved_model_matches_oracle_and_recorded_predictions(name):
    path = DIRECTORY / name
    model, predict_scores = load_model(path)
    frame, _ = make_table("categories" in name)
    link = np.exp if "poisson" in name else center_scores if "multiclass" in name else np.asarray
    result = check_values(model, frame, predict_scores, link=link)

    recorded = link(np.array(json.loads((path.parent / "raw_scores.json").read_text())[path.name]))
    assert_allclose(result.base_values[0], np.average(recorded[BASELINES], axis=0, weights=WEIGHTS), atol=1e-5)
    assert_allclose(result.base_values + result.values.sum(axis=1), recorded[ROWS], atol=1e-5)
