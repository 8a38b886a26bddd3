"""Native categories, compared with the same settings on an array of category codes."""

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from plotnine.data import diamonds
from sklearn.ensemble import HistGradientBoostingRegressor
from xgboost import XGBRegressor

from benchmarks.harness import ResultRow, measure_uig

CATBOOST = {"iterations": 300, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
#: Each takes the names of the category columns.
MODELS = {
    "HistGradientBoosting": lambda names: HistGradientBoostingRegressor(random_state=0, early_stopping=False),
    "XGBoost": lambda names: XGBRegressor(n_jobs=1, enable_categorical=True),
    "LightGBM": lambda names: LGBMRegressor(n_jobs=1, verbose=-1),
    "CatBoost, one-hot": lambda names: CatBoostRegressor(cat_features=names, one_hot_max_size=10, **CATBOOST),
    "CatBoost, combined statistics": lambda names: CatBoostRegressor(cat_features=names, **CATBOOST),
}
SIZES = {"100 × 100": (100, 100), "5,000 rows × 1": (5000, 1)}


def compare_methods(label, make_model, frame, y, sizes):
    names = frame.select_dtypes("category").columns.tolist()
    codes = frame.assign(**{name: frame[name].cat.codes for name in names}).to_numpy(float)
    native, numeric = make_model(names).fit(frame, y), make_model(None).fit(codes, y)
    for size in sizes:
        n, m = SIZES[size]
        encoded_seconds = measure_uig(numeric, codes[-m:], codes[:n]).seconds
        yield ResultRow(
            f"{label}; {size}", measure_uig(native, frame[-m:], frame[:n]).seconds, {"on codes": encoded_seconds}
        )


def run_suite():
    frame = diamonds.sample(20_000, random_state=0)
    frame = frame.assign(**{name: frame[name].cat.as_unordered() for name in ("cut", "color", "clarity")})
    y = np.log(frame.pop("price").to_numpy())
    for name, make_model in MODELS.items():
        yield from compare_methods(f"{name}; diamonds", make_model, frame, y, ["5,000 rows × 1"])
    rng = np.random.default_rng(0)
    shop = rng.integers(10_000, size=len(y))
    frame["shop"] = pd.Categorical.from_codes(shop, [f"shop {k}" for k in range(10_000)])
    y = y + rng.normal(size=10_000)[shop] / 3
    for name in ("XGBoost", "LightGBM", "CatBoost, combined statistics"):
        yield from compare_methods(f"{name}; 10,000 levels", MODELS[name], frame, y, ["100 × 100"])
