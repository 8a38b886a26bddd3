"""Other libraries: 50 baselines, compared with SHAP's best explainer for each."""

import numpy as np
import pandas as pd
import shap
import statsmodels.formula.api as smf
from interpret.glassbox import ExplainableBoostingRegressor

from benchmarks.data import make_synthetic_data
from benchmarks.harness import ResultRow, measure, measure_uig

N_BASELINES = 50


def compare_per_row(case, timing, n_rows, peers, rows, note=""):
    others = {name: measure(lambda peer=peer: peer(rows), 0).seconds / len(rows) for name, peer in peers.items()}
    return ResultRow(case + ", a row", timing.seconds / n_rows, others, note)


def build_permutation_explainer(predict, background):
    explainer = shap.PermutationExplainer(predict, background)
    return {"SHAP permutation": lambda X: explainer(X, silent=True)}


def benchmark_boosting_machine(interactions):
    X, y = make_synthetic_data(3000, 10)
    model = ExplainableBoostingRegressor(interactions=interactions, outer_bags=1, max_rounds=300, n_jobs=1).fit(X, y)
    background = X[:N_BASELINES]
    peers = build_permutation_explainer(model.predict, background)
    if not interactions:
        peers["SHAP additive"] = shap.AdditiveExplainer(model.predict, background)
    return compare_per_row(
        f"EBM, 10 features and {interactions} pairs", measure_uig(model, background, X[:1000]), 1000, peers, X[:3]
    )


def benchmark_formula(terms):
    X, y = make_synthetic_data(3000, 8)
    frame = pd.DataFrame(X, columns=list("abcdefgh")).assign(town=np.arange(len(X)) % 6)
    results = smf.poisson(f"y ~ {terms}", frame.assign(y=np.exp(y / y.std()).round())).fit(disp=0)
    background = frame[:N_BASELINES]
    peers = build_permutation_explainer(
        lambda x: results.predict(pd.DataFrame(x, columns=frame.columns)), background.to_numpy()
    )
    n_rows = 100 if "*" in terms else 1000
    return compare_per_row(
        f"Poisson, `{terms}`", measure_uig(results, background, frame[:n_rows]), n_rows, peers, frame[:3].to_numpy()
    )


def benchmark_skorch_pipeline():
    import skorch
    import torch
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    X, y = (part.astype(np.float32) for part in make_synthetic_data(3000))
    module = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    net = skorch.NeuralNetRegressor(module, max_epochs=3, verbose=0, iterator_valid__batch_size=8192)
    model = make_pipeline(StandardScaler(), net).fit(X, y[:, None])
    background = X[:N_BASELINES]
    deep = shap.DeepExplainer(module, torch.tensor(model[0].transform(background)))
    peers = {"SHAP deep": lambda rows: deep.shap_values(torch.tensor(model[0].transform(rows)), check_additivity=False)}
    return compare_per_row("Scaler and skorch", measure_uig(model, background, X[:1000]), 1000, peers, X[:100])


def run_suite():
    yield benchmark_boosting_machine(0)
    yield benchmark_boosting_machine(20)
    yield benchmark_formula("a + b + c + d + e + f + g + h + C(town)")
    yield benchmark_formula("a * b + I(c**2) + d + e + f + g + h + C(town)")
    yield benchmark_skorch_pipeline()
