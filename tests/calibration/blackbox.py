"""Seeded models for the calibration of the black box and of ``tree_numeric``, with independent expected values."""

from functools import partial

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import special_ortho_group
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

import unifiedig as uig

ROW_COUNT = 30
FEATURE_COUNT = 4
STUMP_COUNT = 31
FEW_ROW_COUNT = 6
AXES = np.eye(FEATURE_COUNT)


def draw_endpoints(seed, baseline_count):
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=(ROW_COUNT, FEATURE_COUNT)), rng.normal(size=(baseline_count, FEATURE_COUNT))


def sum_crossings(function, normals, thresholds, rows, background):
    """Exact values of a `function` that jumps only where ``x @ normals[k]`` crosses `thresholds[k]`, without ties.

    Each jump is divided between the features in proportion to their velocities along the normal.
    """
    values = np.zeros(rows.shape)
    for row, row_values in zip(rows, values, strict=True):
        for baseline in background:
            velocities = normals * (row - baseline)
            fractions = velocities / velocities.sum(axis=1, keepdims=True)
            times = (thresholds - normals @ baseline) / velocities.sum(axis=1)
            order = np.argsort(times)
            order = order[(times[order] > 0) & (times[order] < 1)]
            edges = np.r_[0, times[order], 1]
            outputs = function(baseline + (edges[:-1, None] + edges[1:, None]) / 2 * (row - baseline))
            row_values += np.diff(outputs) @ fractions[order] / len(background)
    return values


def draw_training_data(rng, row_count):
    data = rng.normal(size=(row_count, FEATURE_COUNT))
    return data, data @ rng.normal(size=FEATURE_COUNT) + 2 * data[:, 0] * data[:, 1] + rng.normal(size=row_count)


def generate_ensemble(model_type, seed, baseline_count, **parameters):
    rng, rows, background = draw_endpoints(seed, baseline_count)
    model = model_type(random_state=seed, **parameters).fit(*draw_training_data(rng, 300))
    rows = rows[: ROW_COUNT if baseline_count == 1 else ROW_COUNT // 2]
    explanation = uig.Explainer(model.predict, background, fallback="black_box")(rows)
    return explanation, uig.Explainer(model, background)(rows).values


def generate_correlated_booster(seed, baseline_count):
    """Every path runs along the ridge between two nearly equal features, so the paths' errors do not average out."""
    rng, rows, background = draw_endpoints(seed, baseline_count)
    data, target = draw_training_data(rng, 500)
    target += 5 * data[:, 1]
    mixing = AXES.copy()
    mixing[:2, 1] = 1, 0.05
    model = GradientBoostingRegressor(n_estimators=20, max_depth=6, learning_rate=0.3, random_state=seed)
    model.fit(data @ mixing, target + 3 * data[:, 0])
    rows, background = rows[:FEW_ROW_COUNT] @ mixing, background @ mixing
    explanation = uig.Explainer(model.predict, background, fallback="black_box")(rows)
    return explanation, uig.Explainer(model, background)(rows).values


def generate_integer_booster(seed, baseline_count):
    """Small integers, whose thresholds tie at the midpoint of many paths."""
    rng, rows, background = draw_endpoints(seed, baseline_count)
    data, target = draw_training_data(rng, 500)
    model = GradientBoostingRegressor(n_estimators=20, max_depth=6, random_state=seed).fit(np.rint(3 * data), target)
    rows, background = np.rint(3 * rows[:FEW_ROW_COUNT]), np.rint(3 * background)
    explanation = uig.Explainer(model.predict, background, fallback="black_box")(rows)
    return explanation, uig.Explainer(model, background)(rows).values


def generate_vote(fallback, seed, baseline_count):
    """A majority of decision stumps, whose jumps all have the same size and often cancel."""
    rng, rows, background = draw_endpoints(seed, baseline_count)
    features = rng.integers(FEATURE_COUNT, size=STUMP_COUNT)
    thresholds = rng.normal(scale=0.7, size=STUMP_COUNT)
    signs = rng.choice([-1.0, 1.0], size=STUMP_COUNT)

    def predict(points):
        return 1.0 * ((points[:, features] > thresholds) @ signs > signs.sum() / 2)

    rows = rows[: ROW_COUNT if baseline_count == 1 else ROW_COUNT // 2]
    explanation = uig.Explainer(predict, background, fallback=fallback)(rows)
    return explanation, sum_crossings(predict, AXES[features], thresholds, rows, background)


def generate_narrow_rule(fallback, seed, baseline_count):
    """A rule on two columns that holds in a quadrant and one that holds in a small box, beside a step."""
    rng, rows, background = draw_endpoints(seed, baseline_count)
    features = np.array([0, 1, 2, 2, 3, 3, 0])
    thresholds = rng.normal(scale=0.3, size=5)[[0, 1, 2, 2, 3, 3, 4]] + [0, 0, 0, 0.3, 0, 0.3, 0]

    def predict(points):
        above = (points[:, features] > thresholds).T
        return 5.0 * (above[0] & ~above[1]) + 5.0 * (above[2] & ~above[3] & above[4] & ~above[5]) + above[6]

    explanation = uig.Explainer(predict, background, fallback=fallback)(rows)
    return explanation, sum_crossings(predict, AXES[features], thresholds, rows, background)


def generate_neighbors(is_classifier, seed, baseline_count, **options):
    """Nearest neighbors, which jump where two training points are equally far. A classifier's jumps often cancel."""
    rng, rows, background = draw_endpoints(seed, baseline_count)
    data, target = draw_training_data(rng, 30)
    target = 1.0 * (target > 0) if is_classifier else target
    neighbor_count = 1 + seed % 3
    tree = KDTree(data)

    def predict(points):
        return target[tree.query(points, np.arange(neighbor_count) + 1)[1]].mean(axis=1)

    first, second = data[np.array(np.triu_indices(len(data), 1))]
    thresholds = ((first**2).sum(axis=1) - (second**2).sum(axis=1)) / 2
    rows = rows[:FEW_ROW_COUNT]
    explanation = uig.Explainer(predict, background, fallback="black_box", **options)(rows)
    return explanation, sum_crossings(predict, first - second, thresholds, rows, background)


def generate_rotated_tree(rotated_count, seed, baseline_count):
    """A tree behind a rotation of the first `rotated_count` features. The others keep axis-aligned thresholds."""
    rng, rows, background = draw_endpoints(seed, baseline_count)
    rotation = AXES.copy()
    rotation[:rotated_count, :rotated_count] = special_ortho_group.rvs(rotated_count, random_state=rng)
    data, target = draw_training_data(rng, 300)
    model = DecisionTreeRegressor(max_depth=5, random_state=seed).fit(data @ rotation.T, target)
    is_split = model.tree_.feature >= 0

    def predict(points):
        return model.predict(points @ rotation.T)

    rows = rows[:FEW_ROW_COUNT]
    explanation = uig.Explainer(predict, background, fallback="black_box")(rows)
    normals = rotation[model.tree_.feature[is_split]]
    return explanation, sum_crossings(predict, normals, model.tree_.threshold[is_split], rows, background)


def generate_gated_terms(seed, baseline_count):
    """Linear terms that each count on one side of a hyperplane, evaluated in float32."""
    rng, rows, background = draw_endpoints(seed, baseline_count)
    normals, slopes = rng.normal(size=(2, 3, FEATURE_COUNT))

    def predict(points):
        points = points.astype(np.float32)
        return ((points @ normals.T > 0) * (1 + points @ slopes.T)).sum(axis=1).astype(np.float32)

    rows = rows[:FEW_ROW_COUNT]
    explanation = uig.Explainer(predict, background, fallback="black_box")(rows)
    changes = rows[:, None] - background
    velocities = changes @ normals.T
    times = -(background @ normals.T) / velocities
    jumps = (1 + background @ slopes.T + times * (changes @ slopes.T)) * ((times > 0) & (times < 1))
    durations = np.where(velocities > 0, 1 - times.clip(0, 1), times.clip(0, 1))
    return explanation, (changes * (jumps / np.abs(velocities) @ normals + durations @ slopes)).mean(axis=1)


def generate_network(seed, baseline_count):
    """One tanh layer, whose path integral has a closed form."""
    rng, rows, background = draw_endpoints(seed, baseline_count)
    first, second = rng.normal(size=(FEATURE_COUNT, 8)), rng.normal(size=8)
    explanation = uig.Explainer(lambda points: np.tanh(points @ first) @ second, background, fallback="black_box")(rows)
    changes = rows[:, None] - background
    slopes = (np.tanh(rows @ first)[:, None] - np.tanh(background @ first)) / (changes @ first)
    return explanation, (changes * ((slopes * second) @ first.T)).mean(axis=1)


GENERATORS = {
    "black box, booster": partial(generate_ensemble, GradientBoostingRegressor, n_estimators=10, learning_rate=0.3),
    "black box, forest": partial(generate_ensemble, RandomForestRegressor, n_estimators=4, max_depth=5),
    "black box, correlated features": generate_correlated_booster,
    "black box, integer features": generate_integer_booster,
    "black box, vote": partial(generate_vote, "black_box"),
    "black box, narrow rule": partial(generate_narrow_rule, "black_box"),
    "black box, nearest neighbors": partial(generate_neighbors, False),
    "black box, votes of nearest neighbors": partial(generate_neighbors, True),
    "black box, nearest neighbors in few steps": partial(
        generate_neighbors, False, n_steps=16, check_completeness=False
    ),
    "black box, rotated tree": partial(generate_rotated_tree, FEATURE_COUNT),
    "black box, partly rotated tree": partial(generate_rotated_tree, 2),
    "black box, gated terms": generate_gated_terms,
    "black box, network": generate_network,
    "tree_numeric, vote": partial(generate_vote, "tree_numeric"),
    "tree_numeric, narrow rule": partial(generate_narrow_rule, "tree_numeric"),
}
