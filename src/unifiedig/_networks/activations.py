"""Verification of the logits of a final softmax or sigmoid against the model's output."""

import numpy as np
from scipy.special import expit, softmax

from unifiedig._ir import Array
from unifiedig._networks.contract import FinalActivation
from unifiedig._networks.probe import exceeds_rounding


def verify_scores(scores: Array, returned: Array, activation: FinalActivation, eps: float) -> None:
    """Raise unless `activation` maps `scores` (rows, outputs) to `returned`, of the same shape."""
    if activation not in ("softmax", "sigmoid"):
        return
    with np.errstate(all="ignore"):
        if activation == "sigmoid":
            is_mismatch = exceeds_rounding(expit(scores), returned, eps)
        else:  # It may be a log-softmax.
            probabilities = softmax(scores, axis=1)
            is_mismatch = all(exceeds_rounding(probabilities, actual, eps) for actual in (returned, np.exp(returned)))
    if is_mismatch:
        raise ValueError(
            f"The logits of the model's final {activation} do not reproduce the output that it returns. Make it "
            "return logits, or pass output_kind='regression' to explain the output as it is returned."
        )
