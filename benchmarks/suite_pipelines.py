"""Pipelines on raw frames, and sparse rows.

"Arrays" is our own time for the final estimator on the encoded columns, so a ratio of 0.67 there is 1.5 times slower.
"""

import tracemalloc

import numpy as np
import pandas as pd
import shap
from category_encoders import TargetEncoder
from feature_engine.encoding import MeanEncoder
from feature_engine.imputation import MeanMedianImputer
from feature_engine.outliers import Winsorizer
from lightgbm import LGBMRegressor
from plotnine.data import diamonds
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import KernelPCA
from sklearn.ensemble import RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    PowerTransformer,
    StandardScaler,
)
from sklearn.svm import SVR
from skrub import tabular_pipeline
from xgboost import XGBRegressor

import unifiedig as uig
from benchmarks.harness import ResultRow, measure, measure_uig

TEXT = ["cut", "color", "clarity"]
NUMBERS = ["carat", "depth", "table", "x", "y", "z"]
#: SHAP's time grows with the rows, so it is measured on this many and scaled.
SHAP_ROWS = 3


def load_raw_diamonds():
    sample = diamonds.sample(12_000, random_state=0).astype(dict.fromkeys(TEXT, object))
    sample.loc[sample.index[::10], "depth"] = np.nan
    return sample.drop(columns="price"), np.log(sample.price)


def build_preprocessor(scaler):
    numbers = make_pipeline(SimpleImputer(), scaler)
    return make_column_transformer((OneHotEncoder(), TEXT), remainder=numbers, sparse_threshold=0)


def measure_permutation_shap(model, background, X):
    """Time SHAP at its default 500 evaluations. Its masker is numeric, so text is passed as category codes."""
    categories = {name: np.unique(pd.concat([background, X])[name]) for name in TEXT}

    def encode_categories(frame):
        return frame.assign(**{name: categories[name].searchsorted(frame[name]) for name in TEXT}).to_numpy(float)

    def predict(rows):
        frame = pd.DataFrame(rows, columns=X.columns)
        return model.predict(frame.assign(**{name: categories[name][frame[name].astype(int)] for name in TEXT}))

    explainer = shap.PermutationExplainer(
        predict, shap.maskers.Independent(encode_categories(background), len(background))
    )
    timing = measure(lambda: explainer(encode_categories(X[:SHAP_ROWS]), silent=True), budget=0)
    return timing.seconds * len(X) / SHAP_ROWS


def compare_with_arrays(case, model, background, X, with_shap=True):
    others = {"arrays": measure_uig(model[-1], model[0].transform(background), model[0].transform(X)).seconds}
    if with_shap:
        others["permutation SHAP"] = measure_permutation_shap(model, background, X)
    return ResultRow(f"{case}; {len(X):,} × {len(background)}", measure_uig(model, background, X).seconds, others)


def benchmark_with_memory(case, model, background, X):
    tracemalloc.start()
    values = uig.Explainer(model, background, n_jobs=1)(X).values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    size = values.data.nbytes + values.indices.nbytes if sparse.issparse(values) else values.nbytes
    note = f"peak {peak / 1e6:,.0f} MB, of which {size / 1e6:,.0f} MB is the result"
    return ResultRow(case, measure_uig(model, background, X).seconds, note=note)


def generate_corpus(n_documents=10_000, n_words=100_000, length=150):
    """Generate documents with Zipf-distributed word frequencies."""
    rng = np.random.default_rng(0)
    words = (n_words ** rng.random(n_documents * length)).astype(np.int32)
    rows = np.arange(n_documents, dtype=np.int32).repeat(length)
    return sparse.csr_array((rng.random(len(words)), (rows, words)), shape=(n_documents, n_words))


def make_column_adder(**columns):
    return FunctionTransformer(lambda X: X.assign(**columns))


def build_opaque_cases():
    """Return pipelines whose custom transformers are evaluated along each path, by name."""
    booster = LGBMRegressor(n_jobs=1, verbose=-1)
    encoded = make_column_transformer((OrdinalEncoder(), TEXT), remainder=SimpleImputer())
    numbers = make_column_transformer((make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS))
    ratio = make_column_adder(spread=lambda X: X.carat / (X.table * X.depth))
    binary_features = make_column_adder(
        large=lambda X: X.carat > 1,
        is_missing=lambda X: X.depth.isna(),
        band=lambda X: pd.cut(X.table, [0, 55, 58, 99], labels=False),
    )
    return {
        "a ratio; LightGBM": make_pipeline(ratio, encoded, booster),
        "a ratio; XGBoost": make_pipeline(ratio, encoded, XGBRegressor(n_jobs=1)),
        "PolynomialFeatures; LightGBM": make_pipeline(numbers, PolynomialFeatures(), booster),
        "a comparison, isna and cut; LightGBM": make_pipeline(binary_features, encoded, booster),
        "the same and a ratio; MLP": make_pipeline(
            binary_features, ratio, build_preprocessor(StandardScaler()), MLPRegressor(max_iter=30, random_state=0)
        ),
        "category_encoders; LightGBM": make_pipeline(TargetEncoder(cols=TEXT), booster),
        "feature-engine; LightGBM": make_pipeline(MeanMedianImputer(), Winsorizer(), MeanEncoder(), booster),
        "skrub's tabular_pipeline": tabular_pipeline("regressor"),
        "KernelPCA; LightGBM": make_pipeline(numbers, KernelPCA(5, kernel="rbf"), booster),
        "KernelPCA; Ridge": make_pipeline(numbers, KernelPCA(5, kernel="rbf"), Ridge()),
    }


def benchmark_opaque_case(case, model, X, y):
    n_fitted = 300 if "KernelPCA" in case else 2000
    model = clone(model).fit(X[-n_fitted:], y[-n_fitted:])
    background = X[:100]
    rows = X[100:200]
    explainer = uig.Explainer(model, background, n_jobs=1)
    timing = measure(lambda: explainer(rows))
    others = {
        "attribute_after": measure_uig(model, background, rows, attribute_after=model.steps[-2][0]).seconds,
        "permutation SHAP": measure_permutation_shap(model, background, rows),
    }
    note = f"estimated error {timing.result.integration_error.mean():.2%}"
    return ResultRow(f"{case}; diamonds; 100 × 100", timing.seconds, others, note)


FORMULA_CASES = {
    "log(x + 1); LightGBM": (lambda X: np.log(X + 1), LGBMRegressor(n_jobs=1, verbose=-1)),
    "log(x + 1); Ridge": (lambda X: np.log(X + 1), Ridge()),
    "a sum of columns; Ridge": (lambda X: X.assign(size=X.x + X.y + X.z), Ridge()),
    "a product of columns; Ridge": (lambda X: X.assign(volume=X.x * X.y * X.z), Ridge()),
}


def benchmark_formula_case(case, function, final, X, y):
    """Compare a parsed custom transformer with the same one behind a call that the parser does not support."""
    X = X[NUMBERS].fillna(X.depth.median())

    def measure_step(step):
        model = make_pipeline(FunctionTransformer(step), clone(final)).fit(X[-2000:], y[-2000:])
        return measure_uig(model, X[:100], X[100:200])

    parsed = measure_step(function)
    opaque = measure_step(lambda X: function(X.infer_objects()))
    difference = np.abs(opaque.result - parsed.result).sum() / np.abs(parsed.result).sum()
    note = f"relative difference {difference:.0e}"
    return ResultRow(f"{case}; diamonds; 100 × 100", parsed.seconds, {"as an opaque step": opaque.seconds}, note)


def run_suite():
    X, y = load_raw_diamonds()
    for case, (function, final) in FORMULA_CASES.items():
        yield benchmark_formula_case(case, function, final, X, y)
    for case, model in build_opaque_cases().items():
        yield benchmark_opaque_case(case, model, X, y)
    for case, scaler, final in [
        ("XGBoost", StandardScaler(), XGBRegressor(n_jobs=1)),
        ("LightGBM", StandardScaler(), LGBMRegressor(n_jobs=1, verbose=-1)),
        ("LightGBM behind a power transform", PowerTransformer(), LGBMRegressor(n_jobs=1, verbose=-1)),
        ("RandomForest", StandardScaler(), RandomForestRegressor(random_state=0)),
        ("MLP", StandardScaler(), MLPRegressor(max_iter=30, random_state=0)),
        ("RBF SVR", StandardScaler(), SVR()),
        ("Ridge", StandardScaler(), Ridge()),
    ]:
        model = make_pipeline(build_preprocessor(scaler), final).fit(X[-2000:], y[-2000:])
        yield compare_with_arrays(f"{case}; diamonds", model, X[:100], X[100:200])
        if case in ("XGBoost", "MLP", "Ridge"):
            yield compare_with_arrays(f"{case}; diamonds", model, X[:100], X[:10_000], with_shap=False)

    documents = generate_corpus()
    model = Ridge().fit(documents[:1000], documents[:1000, :500].sum(axis=1))
    for label, background in [("the empty document", 0), ("20 documents", documents[:20])]:
        yield benchmark_with_memory(f"Ridge; 10,000 × 100,000 sparse; against {label}", model, background, documents)

    rng = np.random.default_rng(0)
    shop_ids = (rng.permutation(30_000) % 10_000).astype(str)
    shops = pd.DataFrame({"shop": shop_ids, "size": rng.normal(size=30_000)})
    wide = pd.DataFrame(rng.normal(size=(2000, 2000))).add_prefix("x").mask(rng.random((2000, 2000)) < 0.05)
    for name, make_model in [
        ("Ridge", Ridge),
        ("XGBoost", lambda: XGBRegressor(n_estimators=20, max_bin=16, n_jobs=1)),
    ]:
        encoder = make_column_transformer((OneHotEncoder(), ["shop"]), remainder="passthrough")
        model = make_pipeline(encoder, make_model()).fit(shops, shops["size"] + (shops.shop < "2"))
        yield benchmark_with_memory(f"{name}; 10,000 categories; 30,000 × 100", model, shops[:100], shops)
        model = make_pipeline(SimpleImputer(), StandardScaler(), make_model()).fit(wide[:500], wide[:500].sum(axis=1))
        yield benchmark_with_memory(f"{name}; 2,000 columns with missing values; 2,000 × 100", model, wide[:100], wide)
