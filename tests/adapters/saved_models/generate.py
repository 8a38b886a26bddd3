"""Saves small boosters, and their predictions, with an older release of one library.

Run ``python generate.py xgboost`` (or lightgbm, catboost) in an environment that has that release, NumPy and pandas.
The files go to a directory named after the release, beside this script.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

#: The number of leading rows whose predictions are recorded.
RECORDED_ROW_COUNT = 20
ROUND_COUNT = 3


def make_table(is_categorical):
    """Return the features and a positive target. Only exact arithmetic is used, so every NumPy gives the same rows."""
    index = np.arange(300)
    frame = pd.DataFrame({"size": index * 37 % 101 / 25 - 2, "age": index * 53 % 89 / 30, "garden": index % 7 % 2.0})
    codes = index * 7 % 11 % 4
    target = 6 + frame["size"] * (1 + frame.garden) + frame.age + np.array([3, 0, 4, 1])[codes] * is_categorical
    frame.loc[index % 9 == 1, "age"] = np.nan
    if is_categorical:
        frame["town"] = pd.Categorical.from_codes(codes, ["Ash", "Bay", "Cove", "Dale"])
    return frame, target.to_numpy()


def make_labels(name, target):
    if "multiclass" in name:
        return np.digitize(target, [6.5, 9])
    if "binary" in name:
        return (target > 9).astype(int)
    return np.column_stack([target, np.abs(target - 8)]) if "vector" in name else target


def save_xgboost(xgboost, directory):
    models = {
        "dart_binary.json": {"booster": "dart", "rate_drop": 0.5, "one_drop": 1, "objective": "binary:logistic"},
        "categories_poisson.ubj": {"objective": "count:poisson", "max_cat_to_onehot": 1, "base_score": 9},
        "multiclass.ubj": {"objective": "multi:softprob", "num_class": 3, "max_depth": 2},
    }
    # XGBoost 3.4 crashes while loading the vector leaves of version 2.1.
    if int(xgboost.__version__.split(".")[0]) >= 3:
        models["vector_leaves.ubj"] = {"multi_strategy": "multi_output_tree"}
    for name, parameters in models.items():
        frame, target = make_table("categories" in name)
        data = xgboost.DMatrix(frame, make_labels(name, target), enable_categorical=True)
        booster = xgboost.train({"max_depth": 3, "tree_method": "hist", "nthread": 1, **parameters}, data, ROUND_COUNT)
        booster.save_model(directory / name)
        yield name, booster.predict(data, output_margin=True)


def save_lightgbm(lightgbm, directory):
    models = {
        "dart_binary.txt": {"boosting": "dart", "drop_rate": 0.5, "skip_drop": 0, "objective": "binary"},
        "categories_poisson.txt": {"objective": "poisson", "min_data_per_group": 5, "learning_rate": 0.5},
    }
    for name, parameters in models.items():
        frame, target = make_table("categories" in name)
        data = lightgbm.Dataset(frame, make_labels(name, target))
        booster = lightgbm.train({"num_leaves": 6, "verbose": -1, "num_threads": 1, **parameters}, data, ROUND_COUNT)
        booster.save_model(str(directory / name))
        yield name, booster.predict(frame, raw_score=True)


def save_catboost(catboost, directory):
    models = {
        "categories_binary.cbm": {"loss_function": "Logloss", "cat_features": ["town"]},
        "multiclass.cbm": {"loss_function": "MultiClass", "grow_policy": "Depthwise"},
    }
    for name, parameters in models.items():
        frame, target = make_table("categories" in name)
        model = catboost.CatBoost({"iterations": 6, "depth": 3, "allow_writing_files": False, **parameters})
        model.fit(frame, make_labels(name, target), verbose=False)
        model.save_model(str(directory / name))
        yield name, model.predict(frame, prediction_type="RawFormulaVal")


def save_models(library_name):
    library = importlib.import_module(library_name)
    directory = Path(__file__).parent / f"{library_name}-{library.__version__}"
    directory.mkdir(exist_ok=True)
    save = {"xgboost": save_xgboost, "lightgbm": save_lightgbm, "catboost": save_catboost}[library_name]
    raw_scores = {name: scores[:RECORDED_ROW_COUNT].tolist() for name, scores in save(library, directory)}
    (directory / "raw_scores.json").write_text(json.dumps(raw_scores) + "\n")


if __name__ == "__main__":
    save_models(sys.argv[1])
