import copy
import inspect
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import (
    AdaBoostClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.neighbors import KNeighborsRegressor

import unifiedig as uig
from tests.cases.data import NAMES, make_table

FRAME, Y = make_table()
ROWS, BACKGROUND = FRAME[:6], FRAME[6:16]


@pytest.fixture(scope="module", params=[Ridge(), GradientBoostingRegressor(n_estimators=10)], ids=["linear", "trees"])
def model(request):
    return request.param.fit(FRAME, Y)


@pytest.fixture(scope="module")
def clean(model):
    return uig.Explainer(model, BACKGROUND)(ROWS).values


CONTAINERS = {
    "array": lambda frame: frame.to_numpy(),
    "fortran array": lambda frame: np.asfortranarray(frame.to_numpy()),
    "lists": lambda frame: frame.to_numpy().tolist(),
    "masked array": lambda frame: np.ma.array(frame.to_numpy()),
    "nullable": lambda frame: frame.convert_dtypes(),
    "objects": lambda frame: frame.astype(object),
    "integers and booleans": lambda frame: frame.astype({"weights": "int8", "is_new": bool}),
    "sparse columns": lambda frame: frame.astype(pd.SparseDtype(float, 0.0)),
    "repeated index": lambda frame: frame.set_axis(["a"] * len(frame)),
}


@pytest.mark.parametrize("form", CONTAINERS)
def test_table_containers_give_equal_values(model, clean, form):
    result = uig.Explainer(model, CONTAINERS[form](BACKGROUND))(CONTAINERS[form](ROWS))
    np.testing.assert_allclose(result.values, clean, atol=1e-14)
    assert result.feature_names == NAMES


def test_frames_are_matched_by_name_and_the_result_follows_x(model, clean):
    order = [2, 0, 3, 1]
    result = uig.Explainer(model, BACKGROUND[NAMES[::-1]])(ROWS.iloc[:, order])
    np.testing.assert_allclose(result.values, clean[:, order], atol=1e-14)
    np.testing.assert_array_equal(result.data, ROWS.iloc[:, order])
    assert result.feature_names == [NAMES[j] for j in order]


def test_model_without_feature_names_uses_background_order():
    unnamed_model = Ridge().fit(FRAME.to_numpy(), Y)
    result = uig.Explainer(unnamed_model, BACKGROUND)(ROWS[NAMES[::-1]])
    np.testing.assert_allclose(result.values[:, ::-1], (ROWS - BACKGROUND.mean()) * unnamed_model.coef_)


def test_one_row_keeps_a_sample_axis(model, clean):
    explainer = uig.Explainer(model, BACKGROUND)
    for row in (ROWS.iloc[2], ROWS.iloc[2].to_numpy(), ROWS.iloc[2].tolist()):
        np.testing.assert_allclose(explainer(row).values, clean[2:3], atol=1e-14)
    np.testing.assert_allclose(explainer(ROWS.iloc[2][::-1]).values, clean[2:3, ::-1], atol=1e-14)


def test_background_containers_are_accepted(model):
    def compute_values(background, **options):
        return uig.Explainer(model, background, **options)(ROWS).values

    np.testing.assert_array_equal(compute_values(0), compute_values(np.zeros((1, 4))))
    np.testing.assert_array_equal(
        compute_values(BACKGROUND.mean()[::-1]), compute_values([BACKGROUND.mean().to_numpy()])
    )
    repeated = compute_values(BACKGROUND.iloc[[0, 0, 0, 1]])
    for weights in ([3, 1], [1.5e308, 0.5e308], [3e-320, 1e-320]):
        np.testing.assert_allclose(compute_values(BACKGROUND[:2], baseline_weights=weights), repeated, atol=1e-13)
    np.testing.assert_allclose(
        compute_values(SimpleNamespace(rows=BACKGROUND[:2], weights=[3, 1])), repeated, atol=1e-13
    )


def test_missing_value_markers_are_equivalent():
    with_missing = FRAME.mask(np.random.default_rng(0).random(FRAME.shape) < 0.2)
    explainer = uig.Explainer(HistGradientBoostingRegressor(max_iter=10).fit(with_missing, Y), with_missing[20:30])
    rows = with_missing[:20]
    masked = np.ma.array(rows.fillna(7).to_numpy(), mask=rows.isna())
    for form in (rows.convert_dtypes(), rows.astype(object).mask(rows.isna(), None), masked):
        np.testing.assert_array_equal(explainer(form).values, explainer(rows).values)


INVALID_TABLES = {
    "renamed": (ROWS.rename(columns={"age": "Age"}), "missing: 'age'; extra: 'Age'"),
    "missing": (ROWS.drop(columns="rows"), "missing: 'rows'"),
    "extra": (ROWS.assign(id=1), "extra: 'id'"),
    "duplicate": (ROWS[[*NAMES, "age"]], "duplicate: 'age'"),
    "narrow": (np.zeros((2, 3)), "has 3 columns but the model takes 4"),
    "empty": (ROWS[:0], "is empty"),
    "ragged": ([[1, 2, 3, 4], [1, 2]], "different lengths"),
    "three axes": (np.zeros((2, 4, 1)), "one row or a table"),
    "infinite": (ROWS.assign(rows=np.inf), "Column 'rows' .* infinite"),
    "nan": (ROWS.assign(rows=np.nan)[NAMES[::-1]], "Column 'rows' .* missing value"),
    "complex": (ROWS.assign(rows=1j), "Column 'rows' .* real number"),
    "text": (ROWS.assign(rows="1.5"), "Column 'rows' .* real number"),
    "dates": (ROWS.assign(rows=pd.Timestamp("2020-01-01")), "Column 'rows' .* real number"),
}


@pytest.mark.parametrize("case", INVALID_TABLES)
def test_invalid_table_error_names_argument_and_column(model, case):
    invalid, message = INVALID_TABLES[case]
    with pytest.raises(ValueError, match=message) as error:
        uig.Explainer(model, BACKGROUND)(invalid)
    assert "X" in str(error.value)
    with pytest.raises(ValueError, match=message) as error:
        uig.Explainer(model, invalid)
    assert "background" in str(error.value)


@pytest.mark.parametrize("weights", [[1, -1], [1, np.nan], [1, np.inf], [0, 0], [1], [[1, 1]], ["a", "b"], [1j, 1]])
def test_invalid_weights_raise(model, weights):
    with pytest.raises(ValueError, match="baseline_weights"):
        uig.Explainer(model, BACKGROUND[:2], baseline_weights=weights)


def test_ambiguous_weights_raise(model):
    with pytest.raises(ValueError, match="baseline_weights is missing the index labels"):
        uig.Explainer(model, BACKGROUND, baseline_weights=BACKGROUND["age"].abs().rename(lambda label: f"row {label}"))
    with pytest.raises(ValueError, match="its own weights"):
        uig.Explainer(model, SimpleNamespace(rows=BACKGROUND[:1], weights=[1]), baseline_weights=[1])


@pytest.mark.parametrize(
    "option",
    [
        {"n_steps": 0},
        {"n_steps": 2.5},
        {"completeness_atol": -1},
        {"fallback": "magic"},
        {"probability_floor": 0},
        {"n_jobs": 0},
        {"check_completeness": None},
        {"progress": 1.0},
        {"categorical_features": ["nope"]},
        {"categorical_features": "age"},
        {"attribute_after": "scale"},
        {"output_kind": "classification"},
    ],
    ids=str,
)
def test_invalid_option_error_names_option(model, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        uig.Explainer(model, BACKGROUND, **option)


@pytest.mark.parametrize("value", ["no", 1.5j, np.array([0.5, 2.5])], ids=str)
@pytest.mark.parametrize("option", list(inspect.signature(uig.Explainer).parameters)[2:])
@pytest.mark.parametrize("kind", [uig.Explainer, uig.LossExplainer])
def test_options_reject_wrong_types(kind, option, value):
    with pytest.raises(ValueError, match=option):
        kind(Ridge().fit(FRAME, Y), BACKGROUND, **{option: value})


class Clipped(Ridge):
    def predict(self, X):
        return super().predict(X).clip(0)


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        (Ridge(), "unfitted"),
        (Ridge, "fitted instance"),
        (FRAME, "model first and the background second"),
        ("model.pkl", "pass a fitted model"),
        (np.sin, "JaxModel.*TensorFlowModel"),
        (KNeighborsRegressor().fit(FRAME, Y), "No adapter supports"),
        (Clipped().fit(FRAME, Y), "overrides predict"),
    ],
)
def test_unsupported_model_raises(invalid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        uig.Explainer(invalid, BACKGROUND)


def test_input_mutation_does_not_affect_explainer_or_result(model, clean):
    rows, background, weights = ROWS.to_numpy().copy(), BACKGROUND.to_numpy().copy(), np.ones(10)
    explainer = uig.Explainer(model, background, baseline_weights=weights)
    result = explainer(rows)
    np.testing.assert_array_equal(rows, ROWS)
    rows[:], background[:], weights[0] = 0, 0, 9
    np.testing.assert_array_equal(result.data, ROWS)
    result.values[:], result.data[:], result.base_values[:] = 0, 0, 0
    np.testing.assert_allclose(explainer(ROWS).values, clean, atol=1e-14)


def test_refitted_model_raises(model):
    local_model = copy.deepcopy(model)
    explainer = uig.Explainer(local_model, BACKGROUND)
    local_model.fit(FRAME, -Y)
    with pytest.raises(RuntimeError, match="refitted"):
        explainer(ROWS)


def test_mutated_model_raises_without_completeness_check():
    local_model = SGDRegressor(random_state=0).fit(FRAME, Y)
    explainer = uig.Explainer(local_model, BACKGROUND, check_completeness=False)
    local_model.coef_ *= 1.0001
    with pytest.raises(RuntimeError, match="Build a new explainer"):
        explainer(ROWS)


def test_no_feature_name_warnings(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        uig.Explainer(model, BACKGROUND.to_numpy())(ROWS)
        uig.Explainer(Ridge().fit(FRAME.to_numpy(), Y), BACKGROUND)(ROWS)
    assert not caught


NAMED_ROWS = {
    "dict": lambda frame: frame.iloc[0].to_dict(),
    "dict of columns": lambda frame: frame.to_dict("list"),
    "list of dicts": lambda frame: frame.to_dict("records"),
    "named tuple": lambda frame: next(frame.itertuples(index=False)),
    "list of series": lambda frame: [row for _, row in frame.iterrows()],
    "structured array": lambda frame: frame.to_records(index=False),
    "record": lambda frame: frame.to_records(index=False)[0],
}


@pytest.mark.parametrize("form", NAMED_ROWS)
def test_records_are_matched_by_field_name(model, clean, form):
    result = uig.Explainer(model, BACKGROUND)(NAMED_ROWS[form](ROWS.iloc[:, ::-1]))
    np.testing.assert_allclose(result.values, clean[: len(result), ::-1], atol=1e-14)
    assert result.feature_names == NAMES[::-1]


def test_absent_record_key_is_not_a_missing_value(model):
    rows = ROWS.to_dict("records")
    del rows[2][NAMES[0]]
    with pytest.raises(ValueError, match="rows of X do not all name the same columns"):
        uig.Explainer(model, BACKGROUND)(rows)


def test_reversed_series_with_integer_labels_is_matched_by_label():
    frame = pd.DataFrame(FRAME.to_numpy())
    explainer = uig.Explainer(Ridge().fit(frame, Y), frame)
    np.testing.assert_allclose(explainer(frame.iloc[3, ::-1]).values[:, ::-1], explainer(frame[3:4]).values)


def test_instance_predict_override_is_not_ignored():
    patched = Ridge().fit(FRAME, Y)
    patched.predict = lambda rows: np.exp(Ridge.predict(patched, rows))
    with pytest.raises(TypeError, match="overrides predict"):
        uig.Explainer(patched, BACKGROUND)


def test_errors_name_ragged_columns_datetime_y_and_unknown_options(model):
    with pytest.raises(ValueError, match="X must map each column"):
        uig.Explainer(model, BACKGROUND)(ROWS.to_dict("list") | {NAMES[0]: [1, 2]})
    with pytest.raises(ValueError, match="y must hold finite real numbers"):
        uig.LossExplainer(model, BACKGROUND)(ROWS, pd.date_range("2020", periods=len(ROWS)))
    with pytest.raises(TypeError, match="LossExplainer has no option 'steps'"):
        uig.LossExplainer(model, BACKGROUND, steps=3)


@pytest.mark.parametrize("kind", [AdaBoostClassifier, RandomForestClassifier])
def test_single_class_classifier_has_zero_attributions(kind):
    result = uig.Explainer(kind(n_estimators=2).fit(FRAME, np.zeros(len(Y))), BACKGROUND)(ROWS)
    np.testing.assert_array_equal(result.values, np.zeros(ROWS.shape))
