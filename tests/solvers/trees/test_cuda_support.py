"""Which models ``device="cuda"`` accepts, and the compilation of its kernel without a GPU."""

import numpy as np
import pytest
import torch
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig
from tests.cases import cuda_on_cpu
from tests.cases.trees import (
    build_catboost,
    build_lightgbm,
    build_score_function,
    check_values,
    make_categorical_frame,
    make_classes,
    make_table,
)
from unifiedig._solvers.trees.cuda.traversal import MAX_DEPTH

X, Y = make_table("integer")
LABELS = make_classes(Y, 2)


@pytest.mark.usefixtures("cuda_runtime")
@pytest.mark.parametrize("kind", ["integer", "missing"])
@pytest.mark.parametrize("build_model", [build_lightgbm, build_catboost])
def test_boosters_match_the_oracle(build_model, kind):
    table, y = make_table(kind)
    check_values(build_model().fit(table, y), table, device="cuda")


@pytest.mark.usefixtures("cuda_runtime")
def test_catboost_categories_and_classes_match_the_oracle():
    frame, y = make_categorical_frame()
    model = build_catboost(CatBoostClassifier, cat_features=["town", "kind"], max_ctr_complexity=1, depth=5)
    model.fit(frame, make_classes(y, 3))
    check_values(model, frame, build_score_function(lambda rows: model.predict(rows, "RawFormulaVal")), device="cuda")


@pytest.mark.usefixtures("cuda_runtime")
@pytest.mark.parametrize(
    ("model", "y", "rejected_scale", "suggested_scale"),
    [
        (build_lightgbm(LGBMClassifier), LABELS, "probability", "auto"),
        (build_lightgbm(objective="poisson"), Y, "auto", "margin"),
        (RandomForestClassifier(3, min_samples_leaf=60, random_state=0), LABELS, "auto", "probability"),
    ],
)
def test_link_is_rejected_and_the_suggested_scale_works(model, y, rejected_scale, suggested_scale):
    model.fit(X, y)
    with pytest.raises(ValueError, match=r"device='cuda'.*link"):
        uig.Explainer(model, X[:5], output_scale=rejected_scale, device="cuda")(X[5:9])
    actual, expected = (
        uig.Explainer(model, X[:5], output_scale=suggested_scale, device=device)(X[5:9]) for device in ("cuda", "cpu")
    )
    assert_allclose(actual.values, expected.values, atol=1e-12)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Ridge(), "no trees"),
        (make_pipeline(PCA(2), build_lightgbm()), "linear combinations"),
        (make_pipeline(Normalizer(), build_lightgbm()), "can only be called"),
    ],
)
def test_other_table_models_are_rejected(model, cause):
    table, y = make_table("continuous")
    with pytest.raises(ValueError, match=f"device='cuda'.*{cause}.*Omit device"):
        uig.Explainer(model.fit(table, y), table[:5], device="cuda")(table[5:9])


def test_networks_black_boxes_and_losses_are_rejected():
    booster = build_lightgbm().fit(X, Y)
    with pytest.raises(ValueError, match="a network runs where its weights are"):
        uig.Explainer(torch.nn.Linear(4, 1), X[:5], device="cuda")
    with pytest.raises(ValueError, match="no trees"):
        uig.Explainer(booster.predict, X[:5], fallback="black_box", device="cuda")
    with pytest.raises(ValueError, match="a link or a loss"):
        uig.LossExplainer(booster, X[:5], device="cuda")(X[5:9], Y[5:9])


def test_combined_category_statistics_are_rejected():
    frame, y = make_categorical_frame()
    model = build_catboost(cat_features=["town", "kind"], one_hot_max_size=1, iterations=30, max_ctr_complexity=4)
    with pytest.raises(ValueError, match="max_ctr_complexity=1"):
        uig.Explainer(model.fit(frame, y), frame[:5], device="cuda")(frame[5:9])


@pytest.mark.usefixtures("cuda_runtime")
def test_depth_is_supported_up_to_the_limit():
    rows = np.eye(MAX_DEPTH + 2)
    y = np.arange(len(rows))
    deepest = DecisionTreeRegressor(max_depth=MAX_DEPTH, random_state=0).fit(rows, y)
    assert deepest.get_depth() == MAX_DEPTH
    row = np.linspace(1, 2, len(rows))
    actual, expected = (uig.Explainer(deepest, 0, device=device)([row, row[::-1]]) for device in ("cuda", "cpu"))
    assert_allclose(actual.values, expected.values, atol=1e-12)
    with pytest.raises(ValueError, match=f"depth at most {MAX_DEPTH}"):
        uig.Explainer(DecisionTreeRegressor().fit(rows, y), 0, device="cuda")(row)


def test_missing_gpu_is_an_error_but_a_saved_explainer_still_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    model = build_lightgbm().fit(X, Y)
    uig.Explainer(model, X[:5], device="cuda").save(tmp_path / "explainer")
    explainer = uig.load_explainer(tmp_path / "explainer", model)
    assert_allclose(explainer.background.rows, X[:5])
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        explainer(X[5:9])


def test_tensors_are_accepted_as_tables():
    model = build_lightgbm().fit(X, Y)
    tensor = torch.tensor(X, requires_grad=True)
    assert_allclose(uig.Explainer(model, tensor[:5])(tensor[5:9]).values, uig.Explainer(model, X[:5])(X[5:9]).values)


@pytest.mark.usefixtures("cuda_runtime")
def test_kernel_compiles_for_a_gpu_without_allocating(monkeypatch):
    from numba_cuda_mlir import cuda
    from numba_cuda_mlir.numba_cuda.typing.typeof import typeof

    from unifiedig._solvers.trees.cuda.runtime import attribute_paths

    signatures = []
    launch_kernel = cuda_on_cpu.launch_kernel

    def record_launch(grid, block, *arguments):
        signatures.append(tuple(map(typeof, arguments)))
        return launch_kernel(grid, block, *arguments)

    monkeypatch.setattr(cuda_on_cpu, "launch_kernel", record_launch)
    uig.Explainer(build_lightgbm().fit(X, Y), X[:5], device="cuda")(X[5:9])

    (signature,) = signatures
    assert cuda.compile_cubin(attribute_paths, signature, chip="sm_90").startswith(b"\x7fELF")
    ptx = attribute_paths.inspect_ptx(signature)
    assert "atom.global.add.f64" in ptx
    # The compiler lowers some Python constructs to a `malloc` that is never freed.
    assert "malloc" not in ptx
