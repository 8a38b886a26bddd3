"""Interactions from their definition: a loop over baselines and held features."""

import numpy as np
import pandas as pd

import unifiedig as uig


def hold_feature(X, baseline, feature):
    """Return `X` with the value of the one-row table `baseline` in the column at position `feature`."""
    held = X.copy()
    if isinstance(X, pd.DataFrame):
        name = X.columns[feature]
        held[name] = baseline[name].repeat(len(X)).set_axis(X.index)
    else:
        held[:, feature] = baseline[0, feature]
    return held


def compute_reference(attribute, X, background, weights=None):
    """`attribute(rows, baseline)` returns the attributions (rows, features, *outputs) from one baseline."""
    matrices = []
    for index in range(len(background)):
        baseline = background[index : index + 1]
        values = attribute(X, baseline)
        columns = [values - attribute(hold_feature(X, baseline, j), baseline) for j in range(X.shape[1])]
        matrix = np.stack(columns, axis=2)
        diagonal = np.s_[:, np.arange(X.shape[1]), np.arange(X.shape[1])]
        matrix[diagonal] = 0
        matrix[diagonal] = values - matrix.sum(axis=2)
        matrices.append(matrix)
    return np.average(matrices, axis=0, weights=weights)


def compute_public_reference(model, X, background, weights=None, arguments=None, **options):
    """Compute the interactions from ordinary calls of an explainer, with the keyword `arguments`."""
    explainers = {}

    def attribute(rows, baseline):
        if id(baseline) not in explainers:
            explainers[id(baseline)] = uig.Explainer(model, baseline, **options), baseline
        return explainers[id(baseline)][0](rows, **arguments or {}).values

    return compute_reference(attribute, X, background, weights)
