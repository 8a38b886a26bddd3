"""statsmodels' results, with and without formulas."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.miscmodels.ordinal_model import OrderedModel

import unifiedig as uig
from tests.oracle import compute_relative_error, compute_smooth_oracle

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"a": RNG.normal(size=300), "b": RNG.uniform(1, 3, 300), "band": RNG.choice(list("xyz"), 300)})
DATA["code"] = RNG.choice([10, 20, 40], 300)
DATA["count"] = RNG.poisson(np.exp(DATA.a / 2 + DATA.b / 3 + (DATA.band == "y") / 2))
DATA["won"] = (DATA["count"] > 2).astype(int)
DESIGN = sm.add_constant(DATA[["a", "b"]])
FAMILIES = sm.families


REGRESSORS = {
    "OLS": lambda: sm.OLS(DATA["count"], DESIGN).fit(),
    "robust": lambda: sm.RLM(DATA["count"], DESIGN).fit(),
    "quantile": lambda: sm.QuantReg(DATA["count"] + DATA.b**2, DESIGN).fit(),
    "Poisson": lambda: sm.Poisson(DATA["count"], DESIGN).fit(disp=0),
    "negative binomial": lambda: sm.NegativeBinomial(DATA["count"] ** 2, DESIGN).fit(disp=0),
    "negative binomial P": lambda: sm.NegativeBinomialP(DATA["count"] ** 2, DESIGN).fit(disp=0),
    "generalized Poisson": lambda: sm.GeneralizedPoisson(DATA["count"], DESIGN).fit(disp=0),
    "GEE": lambda: sm.GEE(DATA["count"], DESIGN, DATA.code, family=FAMILIES.Poisson()).fit(),
    "mixed": lambda: sm.MixedLM(DATA["count"], DESIGN, DATA.band).fit(),
    "robust covariance": lambda: sm.OLS(DATA["count"], DESIGN).fit().get_robustcov_results(),
    "ridge": lambda: sm.OLS(DATA["count"], DESIGN).fit_regularized(alpha=0.1, L1_wt=0),
    "Poisson GLM": lambda: sm.GLM(DATA["count"], DESIGN, FAMILIES.Poisson()).fit(),
    "root link": lambda: sm.GLM(DATA["count"] + 3, DESIGN, FAMILIES.Poisson(FAMILIES.links.Sqrt())).fit(),
}


@pytest.mark.parametrize("fit", REGRESSORS.values(), ids=REGRESSORS)
def test_regressors_are_matched_by_name_and_have_a_margin(fit):
    results = fit()
    result = uig.Explainer(results, DESIGN.iloc[:3, ::-1])(DESIGN.iloc[3:7, ::-1])
    assert result.method.startswith("exact")
    assert_allclose(result.values[:, ::-1], compute_smooth_oracle(results.predict, DESIGN[3:7], DESIGN[:3]), atol=1e-7)
    margins = uig.Explainer(results, DESIGN[:3], output_scale="margin")(DESIGN[3:7]).values
    assert_allclose(margins, (DESIGN[3:7] - DESIGN[:3].mean()) * np.asarray(results.params)[:3], atol=1e-12)


CLASSIFIERS = {
    "Logit": lambda x: sm.Logit(DATA.won, x).fit(disp=0),
    "Probit": lambda x: sm.Probit(DATA.won, x).fit(disp=0),
    "cloglog": lambda x: sm.GLM(DATA.won, x, FAMILIES.Binomial(FAMILIES.links.CLogLog())).fit(),
}


@pytest.mark.parametrize("fit", CLASSIFIERS.values(), ids=CLASSIFIERS)
def test_classifiers_on_their_linear_predictor_probability_and_loss(fit):
    x = DESIGN.to_numpy()
    results = fit(x)
    rows = x[3:7]
    background = x[:3]
    scores = (rows - background.mean(axis=0)) * np.asarray(results.params)
    assert_allclose(uig.Explainer(results, background)(rows).values, scores, atol=1e-12)
    probability = uig.Explainer(results, background, output_scale="probability")(rows, offset=0.3).values
    expected = compute_smooth_oracle(lambda p: results.predict(p, offset=0.3), rows, background)
    assert_allclose(probability, expected, atol=1e-7)
    loss = uig.LossExplainer(results, background, loss="log_loss")(rows, [1] * 4).values
    assert_allclose(loss, compute_smooth_oracle(lambda p: -np.log(results.predict(p)), rows, background), atol=1e-6)


@pytest.fixture(params=["patsy", "formulaic"])
def engine(request, monkeypatch):
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", request.param)


@pytest.mark.usefixtures("engine")
def test_formula_with_categories_and_offset():
    results = smf.glm("count ~ a + band + C(code)", DATA, family=FAMILIES.Poisson(), offset=np.log(DATA.b)).fit()
    design = results.model.exog
    by_column = pd.DataFrame(
        compute_smooth_oracle(lambda x: np.exp(x @ results.params.to_numpy()), design[3:7], design[:3]),
        columns=results.params.index,
    )
    expected = pd.DataFrame({name: by_column.filter(regex=rf"\b{name}\b").sum(axis=1) for name in DATA})
    explainer = pickle.loads(pickle.dumps(uig.Explainer(results, DATA[:3])))
    result = explainer(DATA[3:7], offset=np.log(DATA.b[3:7]))
    assert result.method.startswith("exact")
    assert_allclose(result.values, expected.mul(DATA.b[3:7].to_numpy(), axis=0), atol=1e-7)
    assert_allclose(result.base_values + result.values.sum(axis=1), results.fittedvalues[3:7])

    mixed_frame = DATA[3:7].astype({"band": pd.CategoricalDtype(list("zyx")), "a": object, "code": float}).iloc[:, ::-1]
    assert_allclose(explainer(mixed_frame, offset=0).values[:, ::-1], expected, atol=1e-7)


@pytest.mark.usefixtures("engine")
def test_univariate_nonlinear_terms_are_exact_without_link():
    results = smf.ols("count ~ bs(a, df=4) + np.log(b) + I(b > 2) + band", DATA).fit()
    table = DATA[["a", "b", "band"]]
    result = uig.Explainer(results, table[:1])(table[3:7])
    univariate_predictions = [
        results.predict(table.iloc[[0] * 4].assign(**{name: table[name][3:7].to_numpy()})) for name in table
    ]
    assert result.method.startswith("exact")
    assert_allclose(result.values, np.column_stack(univariate_predictions) - results.fittedvalues[0], atol=1e-10)


@pytest.mark.usefixtures("engine")
def test_interactions_and_nonlinear_terms_under_link():
    results = smf.poisson("count ~ a * np.log(b) + I(a**2)", DATA).fit(disp=0)
    table = DATA[["a", "b"]]
    expected = compute_smooth_oracle(
        lambda x: results.predict(pd.DataFrame(x, columns=["a", "b"])), table[3:5], table[:2]
    )
    assert compute_relative_error(uig.Explainer(results, table[:2])(table[3:5]).values, expected) < 1e-3


def test_invalid_formula_input_error_gives_reason():
    results = smf.ols("count ~ a + band", DATA).fit()
    for background in DATA[["a"]], DATA[["a", "band"]].to_numpy():
        with pytest.raises(ValueError, match="reads the columns 'a', 'band' by name"):
            uig.Explainer(results, background)
    for change in {"a": np.nan}, {"band": "new"}:
        with pytest.raises(ValueError, match="without missing values or categories"):
            uig.Explainer(results, DATA[:3])(DATA[3:5].assign(**change))
    with pytest.raises(ValueError, match="depends on the other rows"):
        uig.Explainer(smf.ols("count ~ I(a - a.mean())", DATA).fit(), DATA[:3])(DATA[3:5])


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize(
    "term", ["I(b / b.max())", "I(b - b.min())", "np.minimum(b, b.quantile(0.9))", "I(b / b.std())"]
)
def test_row_dependent_term_is_rejected_with_a_single_baseline(term):
    results = smf.ols(f"count ~ {term} + a", DATA).fit()
    with pytest.raises(ValueError, match="depends on the other rows"):
        uig.Explainer(results, DATA[:1])(DATA[:1])


@pytest.mark.usefixtures("engine")
def test_formula_may_call_pandas():
    results = smf.ols("count ~ pd.cut(a, [-9, 0, 9])", DATA).fit()
    result = uig.Explainer(results, DATA[["a"]])(DATA[["a"]][:8])
    assert_allclose(result.values[:, 0], results.fittedvalues[:8] - results.fittedvalues.mean())


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("labels", [(False, True), ("lost", "won"), ("0", "1")], ids=str)
def test_categorical_outcome_keeps_its_labels(labels):
    data = DATA.assign(outcome=np.array(labels)[DATA.won])
    results = smf.glm("outcome ~ a", data, family=FAMILIES.Binomial()).fit()
    numeric = smf.logit("won ~ a", data).fit(disp=0)
    table = data[["a"]]
    explainer = uig.Explainer(results, table[:5], output_scale="probability")
    expected = numeric.predict(table[5:9]) - numeric.predict(table[:5]).mean()
    assert_allclose(explainer(table[5:9], target=labels[1]).values[:, 0], expected, atol=1e-7)
    default = explainer(table[5:9])
    assert_allclose(default.base_values + default.values[:, 0], results.predict(table[5:9]))
    loss = uig.LossExplainer(results, table[:5], loss="log_loss")(table, data.outcome)
    assert_allclose((loss.base_values + loss.values[:, 0]).sum(), -numeric.llf)


@pytest.mark.parametrize("model_class", [sm.Poisson, sm.NegativeBinomialP])
def test_recorded_exposure_must_be_passed(model_class):
    results = model_class(DATA["count"] ** 2, DESIGN, exposure=DATA.b).fit(disp=0, maxiter=200)
    explainer = uig.Explainer(results, DESIGN[:40], n_baselines=10)
    with pytest.raises(ValueError, match=r"offset is None.*np.log\(exposure\)"):
        explainer(DESIGN[:4])
    for offset, exposure in (np.log(DATA.b), DATA.b[:4]), (0, 1):
        result = explainer(DESIGN[:4], offset=offset)
        assert_allclose(result.base_values + result.values.sum(axis=1), results.predict()[:4] * exposure / DATA.b[:4])


GRADES = DATA.assign(grade=np.digitize(DATA["count"], [2, 4]) + 1)
MULTICLASS = {
    "multinomial": lambda: smf.mnlogit("grade ~ a + b", GRADES).fit(disp=0),
    "ordered": lambda: OrderedModel.from_formula("grade ~ a + b", GRADES).fit(method="bfgs", disp=0),
}


@pytest.mark.parametrize("fit", MULTICLASS.values(), ids=MULTICLASS)
def test_multiclass_results_are_classifiers(fit):
    results = fit()
    table = DATA[["a", "b"]]

    def predict(rows):
        return np.asarray(results.predict(pd.DataFrame(rows, columns=table.columns)))

    result = uig.Explainer(results, table[:2], output_scale="probability")(table[3:6])
    assert_allclose(result.values, compute_smooth_oracle(predict, table[3:6], table[:2]), atol=1e-6)
    log_odds = uig.Explainer(results, table[:2])(table[3:6], target=3, versus=1)
    expected = compute_smooth_oracle(lambda rows: np.log(predict(rows)) @ [-1, 0, 1], table[3:6], table[:2])
    assert_allclose(log_odds.values, expected, atol=1e-5)


def test_cox_model_is_explained_on_its_log_hazard_ratio():
    table = DATA[["a", "b"]]
    times = RNG.exponential(np.exp(-DATA.a))
    for results in sm.PHReg(times, table).fit(), smf.phreg("times ~ a + b", table.assign(times=times)).fit():
        result = uig.Explainer(results, table[:5], fallback="black_box")(table[5:9])
        assert_allclose(result.values, (table[5:9] - table[:5].mean()) * np.asarray(results.params))
        assert_allclose(result.base_values + result.values.sum(axis=1), results.predict().predicted_values[5:9])


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")
def test_unsupported_results_work_with_suggested_black_box():
    results = sm.ZeroInflatedPoisson.from_formula("count ~ a + b", DATA).fit(disp=0)
    table = DATA[["a", "b"]]
    with pytest.raises(TypeError, match="fallback='black_box'"):
        uig.Explainer(results, table[:3])
    values = uig.Explainer(results, table[:3], fallback="black_box")(table[3:5]).values
    expected = compute_smooth_oracle(
        lambda x: results.predict(pd.DataFrame(x, columns=["a", "b"])), table[3:5], table[:3]
    )
    assert compute_relative_error(values, expected) < 0.03


def test_recorded_offset_is_not_dropped_by_a_black_box():
    results = OrderedModel.from_formula("grade ~ a", GRADES, offset=DATA.b).fit(method="bfgs", disp=0)
    table = DATA[["a"]].assign(offset=DATA.b)
    with pytest.raises(ValueError, match="fitted with an offset or exposure"):
        uig.Explainer(results, table[:3], fallback="black_box")
    explainer = uig.Explainer(
        lambda X: results.predict(X, offset=X["offset"].to_numpy()), table[:3], fallback="black_box"
    )
    result = explainer(table[3:5])
    assert_allclose(result.base_values + result.values.sum(axis=1), results.predict()[3:5])
