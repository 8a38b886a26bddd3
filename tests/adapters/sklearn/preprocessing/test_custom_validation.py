"""A custom step must match its traced formula along the paths, and transform each row independently."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import KernelPCA
from sklearn.ensemble import BaggingRegressor, VotingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVR

import unifiedig as uig
from tests.cases.curves import compute_coordinate_oracle
from tests.cases.raw_tables import assert_near
from tests.oracle import compute_smooth_oracle

RNG = np.random.default_rng(0)
NUMBERS = pd.DataFrame(RNG.normal(size=(60, 2)), columns=["a", "b"])
MIXED = NUMBERS.assign(day=pd.date_range("2024", periods=60), town=RNG.choice(["Ash", "Bay", "Bay", "Cove"], 60))
Y = NUMBERS.a * NUMBERS.b + np.arange(60) / 9
BASELINE = pd.DataFrame({"a": [-1.4], "b": [-1.0]})
ROW = pd.DataFrame({"a": [0.6], "b": [1.0]})


def transform_frames_only(change):
    return FunctionTransformer(lambda X: change(X) if isinstance(X, pd.DataFrame) else X)


def apply_deadband(X):
    return X.assign(b=X.b.where(X.b.abs() > 0.01, 0.5))


def apply_deadband_or_pass(X):
    try:
        return apply_deadband(X)
    except (AttributeError, TypeError):
        return X


BRANCHING = {
    "narrow band": transform_frames_only(apply_deadband),
    "small bump": transform_frames_only(lambda X: X + 1e-4 * (X.abs() < 0.3)),
    "swallowed error": FunctionTransformer(apply_deadband_or_pass),
    "array": FunctionTransformer(
        lambda x: np.where(abs(x) < 0.1, 0, x) if isinstance(x, np.ndarray) else x, validate=True
    ),
}


@pytest.mark.parametrize("step", BRANCHING.values(), ids=BRANCHING)
def test_step_that_differs_from_its_formula_is_opaque(step):
    model = make_pipeline(step, SVR()).fit(NUMBERS, Y)
    explanation = uig.Explainer(model, BASELINE)(ROW)
    assert "chords" in explanation.method
    assert_near(explanation.values, compute_coordinate_oracle(model.predict, ROW, BASELINE), 0.01)


def test_formula_mismatch_on_user_rows_is_rejected():
    model = make_pipeline(transform_frames_only(lambda X: X.clip(upper=99)), SVR()).fit(NUMBERS, Y)
    with pytest.raises(TypeError, match=r"treats real rows differently.*attribute_after='functiontransformer'"):
        uig.Explainer(model, BASELINE)(ROW + 100)
    values = uig.Explainer(model, BASELINE, attribute_after="functiontransformer")(ROW + 100).values
    assert_allclose(values.sum(), model.predict(ROW + 100) - model.predict(BASELINE))
    black_box_values = uig.Explainer(model.predict, BASELINE, fallback="black_box")(ROW + 100).values
    assert_allclose(black_box_values.sum(), values.sum())


def test_nan_between_endpoints_is_rejected():
    model = make_pipeline(transform_frames_only(lambda X: X.mask(X.abs() < 0.1)), Ridge()).fit(NUMBERS + 9, Y)
    with pytest.raises(TypeError, match="treats real rows differently"):
        uig.Explainer(model, BASELINE)(ROW)


def test_harmless_type_check_is_accepted():
    model = make_pipeline(
        FunctionTransformer(lambda X: np.exp(X.to_numpy() if isinstance(X, pd.DataFrame) else X)), SVR()
    )
    model.fit(NUMBERS, Y)
    expected = compute_smooth_oracle(lambda x: model[1].predict(np.exp(x)), ROW, BASELINE)
    assert_allclose(uig.Explainer(model, BASELINE)(ROW).values, expected, atol=1e-6)


def test_float32_cancellation_is_accepted():
    X = (NUMBERS * 1e4 + 1.7e9).astype(np.float32)
    model = make_pipeline(FunctionTransformer(lambda X: X / 3600 - 472_222), Ridge()).fit(X, Y)
    hours = model[0].transform(X).to_numpy(float)
    assert_allclose(uig.Explainer(model, X[:9])(X).values, (hours - hours[:9].mean(0)) * model[1].coef_, atol=1e-6)


def test_mutated_step_is_rejected():
    state = {"cap": 5.0}
    model = make_pipeline(FunctionTransformer(lambda X: X.clip(lower=-state["cap"])), Ridge()).fit(NUMBERS, Y)
    explainer = uig.Explainer(model, BASELINE)
    state["cap"] = 1.2
    with pytest.raises(TypeError, match="build a new explainer"):
        explainer(ROW)
    assert_allclose(uig.Explainer(model, BASELINE)(ROW).values, [[1.8, 2]] * model[1].coef_)


def test_inverse_of_a_target_is_checked_too():
    def inverse(y):
        return y + np.exp(-9 * y**2) / 4 if isinstance(y, np.ndarray) else y

    model = TransformedTargetRegressor(SVR(), func=np.positive, inverse_func=inverse, check_inverse=False)
    model.fit(NUMBERS.to_numpy(), Y - 3)
    with pytest.raises(TypeError, match=r"treats real numbers differently.*regressor_.*finite_difference"):
        uig.Explainer(model, 0)
    values = uig.Explainer(model, BASELINE, fallback="finite_difference")(ROW).values
    assert_allclose(values, compute_smooth_oracle(model.predict, ROW, BASELINE), atol=1e-6)
    inner = uig.Explainer(model.regressor_, BASELINE)(ROW).values
    assert_allclose(inner, compute_smooth_oracle(model.regressor_.predict, ROW, BASELINE), atol=1e-6)


def fit_pipeline(column, *steps):
    columns = make_column_transformer((make_pipeline(*steps), [column]), ("passthrough", ["a"]))
    return make_pipeline(columns, Ridge()).fit(MIXED, Y)


DEPENDENT = {
    "since the first day": ("day", lambda t: (t.day - t.day.min()).dt.days.to_frame()),
    "until the last day": ("day", lambda t: (t.day.max() - t.day).dt.days.to_frame()),
    "since the row before": ("day", lambda t: t.day.diff().dt.days.fillna(0).to_frame()),
    "rank": ("day", lambda t: t.rank()),
    "count": ("town", lambda t: t.town.map(t.town.value_counts()).to_frame()),
    "codes": ("town", lambda t: t.town.astype("category").cat.codes.to_frame()),
    "dummies": ("town", pd.get_dummies),
    "centered": ("b", lambda t: t - t.mean()),
}
BAY, COVE = (MIXED.index[MIXED.town == town][5] for town in ("Bay", "Cove"))
SIZES = {
    "one row and one baseline": ([BAY], [COVE]),
    "swapped row and baseline": ([COVE], [BAY]),
    "many rows": ([BAY], MIXED.index[BAY:]),
    "all rows and all baselines": (MIXED.index, MIXED.index),
}


@pytest.mark.parametrize(("baselines", "rows"), SIZES.values(), ids=SIZES)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in DEPENDENT),
        *((name, {"attribute_after": "columntransformer"}) for name in ("centered", "count")),
    ],
    ids=str,
)
def test_row_dependent_step_is_rejected(name, options, baselines, rows):
    column, function = DEPENDENT[name]
    model = fit_pipeline(column, FunctionTransformer(function))
    with pytest.raises(ValueError, match=r"functiontransformer.*the other rows"):
        uig.Explainer(model, MIXED.loc[baselines], **options)(MIXED.loc[rows])


CENTERED = make_pipeline(FunctionTransformer(lambda X: X - X.mean(axis=0)), Ridge())
WRAPPERS = {
    "vote": VotingRegressor([("plain", Ridge()), ("centered", CENTERED)]),
    "bagging": BaggingRegressor(CENTERED, 2, random_state=0),
    "vote behind a parsed step": make_pipeline(StandardScaler(), VotingRegressor([("centered", CENTERED)])),
    "vote behind an opaque step": make_pipeline(FunctionTransformer(np.tan), VotingRegressor([("centered", CENTERED)])),
}


@pytest.mark.parametrize("model", WRAPPERS.values(), ids=WRAPPERS)
def test_row_dependent_step_is_rejected_inside_a_wrapper(model):
    rows = NUMBERS.to_numpy() / 4
    with pytest.raises(ValueError, match=r"functiontransformer.*the other rows"):
        uig.Explainer(clone(model).fit(rows, Y), rows[:1])(rows[1:2])


def test_opaque_step_inside_bagging_receives_its_members_columns():
    rows = RNG.uniform(-1, 1, (60, 3))
    member = make_pipeline(FunctionTransformer(lambda X: np.tan(X) * X[:, ::-1]), Ridge())
    model = BaggingRegressor(member, 3, max_features=2, random_state=0).fit(rows, rows[:, 0] * rows[:, 1:].sum(axis=1))
    expected = compute_smooth_oracle(model.predict, rows[:4], rows[5:8])
    assert_near(uig.Explainer(model, rows[5:8])(rows[:4]).values, expected, 3e-3)


def test_row_dependence_hints_work():
    model = fit_pipeline("town", FunctionTransformer(pd.get_dummies))
    with pytest.raises(ValueError, match=r"OneHotEncoder do, or explain the rest of the pipeline"):
        uig.Explainer(model, MIXED)
    encoded = model[0].transform(MIXED).astype(float)
    remainder_values = uig.Explainer(model[1:], encoded)(encoded).values
    assert_allclose(remainder_values, (encoded - encoded.mean(axis=0)) * model[1].coef_)

    fitted_values = uig.Explainer(fit_pipeline("town", OneHotEncoder()), MIXED)(MIXED).values
    assert_allclose(fitted_values[:, 3], remainder_values[:, :3].sum(axis=1), atol=1e-4)


INDEPENDENT = {
    "month": lambda t: t.day.dt.month.to_frame(),
    "squeezed": lambda t: t.squeeze(axis=1).dt.day.to_frame(),
    "aligned": lambda t: pd.concat([t.day.dt.day, t.day[::-1].dt.month], axis=1).iloc[:, :1],
}


@pytest.mark.parametrize("function", INDEPENDENT.values(), ids=INDEPENDENT)
def test_row_independent_step_passes_for_any_index_and_scale(function):
    model = fit_pipeline("day", FunctionTransformer(function))
    encoded = model[0].transform(MIXED)
    background = MIXED[:9].astype({"day": "datetime64[s]"})
    for rows in (MIXED, MIXED[:1]):
        values = uig.Explainer(model, background)(rows).values
        assert_allclose(values[:, [2, 0]], (encoded[: len(rows)] - encoded[:9].mean(0)) * model[1].coef_, atol=1e-12)


def test_opaque_step_passes_dates_to_their_encoder():
    month = FunctionTransformer(INDEPENDENT["month"])
    columns = make_column_transformer((month, ["day"]), (make_pipeline(StandardScaler(), KernelPCA(2)), ["a", "b"]))
    model = make_pipeline(columns, Ridge()).fit(MIXED, Y)
    values = uig.Explainer(model, MIXED[:1])(MIXED[-1:]).values
    one_feature_changed = pd.concat([MIXED[:1].assign(**{name: MIXED[name].iloc[-1]}) for name in MIXED])
    assert_allclose(values[0], model.predict(one_feature_changed) - model.predict(MIXED[:1]), atol=1e-6)


@pytest.mark.parametrize("statistic", ["max", "min", "median"])
@pytest.mark.parametrize("row_value", [2.0, 3.0], ids=["equal to the baseline", "different"])
def test_row_dependent_step_is_rejected_with_one_baseline_and_one_row(statistic, row_value):
    step = FunctionTransformer(lambda X: X.assign(a=X.a / X.a.agg(statistic)))
    model = make_pipeline(step, Ridge()).fit(NUMBERS + 9, Y)
    with pytest.raises(ValueError, match=r"functiontransformer.*the other rows"):
        uig.Explainer(model, BASELINE.assign(a=2.0))(ROW.assign(a=row_value))


class SkippingPipeline(Pipeline):
    """Leaves out its first step at prediction time."""

    def _iter(self, *args, **kwargs):
        return (entry for entry in super()._iter(*args, **kwargs) if entry[0] > 0)


@pytest.mark.parametrize("step", [StandardScaler(), FunctionTransformer(np.tan)], ids=["parsed", "opaque"])
def test_endpoints_come_from_pipeline_predict(step):
    fitted = make_pipeline(step, StandardScaler(), Ridge()).fit(NUMBERS.to_numpy(), Y)
    model = SkippingPipeline(fitted.steps)
    baseline = BASELINE.to_numpy()
    row = ROW.to_numpy()
    explanation = uig.Explainer(model, baseline)(row)
    assert_allclose(explanation.base_values, model.predict(baseline))
    assert_allclose(explanation.values, (row - baseline) * model[2].coef_ / model[1].scale_)
    with pytest.raises(RuntimeError, match="split at attribute_after"):
        uig.Explainer(model, baseline, attribute_after=fitted.steps[0][0])
