"""Verifies the integrated function against the model's own call on token ids, at both endpoints of each path."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unifiedig._ir import Array, Paths
from unifiedig._networks.tokens import ZERO_EMBEDDING_ID, TokenFunction, perturb_ids

#: Passes over different shapes sum in different orders, and must agree in this fraction of their digits.
_DIGIT_FRACTION = 0.4
#: In half precision, they may differ by this many multiples of `eps`.
_TOLERANCE_EPS = 16


@dataclass(frozen=True)
class EndpointVerifier:
    """For one group of rows, which share their baselines and every input but the token ids."""

    function: TokenFunction
    #: Shape (tokens,): True for tokens that do not move.
    is_fixed: Array
    padding_ids: Sequence[int]
    #: If False, only the rows are verified, and the baselines' outputs are those of `function`.
    checks_baselines: bool

    def compute_outputs(self, paths: Paths) -> tuple[Array, Array]:
        """Return the model's outputs at the rows, (rows, outputs), and at the baselines, (rows, baselines, outputs).

        Raises if the integrated function does not reproduce them.
        """
        row_count = paths.n_rows
        ids = np.concatenate([paths.rows, paths.expand_baselines(paths.baselines)])
        actual = self.function(ids, np.concatenate([paths.row_ids, paths.expand_rows(paths.row_ids)]))
        actual_baselines = actual[row_count:].reshape(row_count, paths.baselines_per_row, -1)

        # A background is either token ids or the zero embedding, which no ids produce.
        is_zero = (paths.baselines == ZERO_EMBEDDING_ID).any()
        has_baseline_ids = self.checks_baselines and not is_zero
        expected = self.function.predict(
            np.concatenate([paths.rows, paths.baselines]) if has_baseline_ids else paths.rows
        )
        expected_rows = expected[:row_count]
        require_equal_rows(actual[:row_count], expected_rows, paths.row_ids, self.function.eps)
        if not has_baseline_ids:
            if self.checks_baselines:
                self._require_embedded_ids(paths.rows[:1], paths.row_ids[:1])
            return expected_rows, actual_baselines

        expected_baselines = np.broadcast_to(expected[row_count:], actual_baselines.shape)
        if (is_different := find_differences(actual_baselines, expected_baselines, self.function.eps)).any():
            row, baseline = np.argwhere(is_different)[0]
            difference = np.abs(actual_baselines - expected_baselines)[row, baseline].max()
            is_padding = np.isin([paths.rows[row], paths.baselines[baseline]], self.padding_ids)
            if (is_padding[0] == is_padding[1]).all():
                raise _create_id_error(difference, paths.row_ids[row])
            self._require_embedded_ids(paths.rows[row, None], paths.row_ids[row, None])
            raise _create_padding_error(difference, paths.row_ids[row])
        return expected_rows, expected_baselines

    def _require_embedded_ids(self, ids: Array, row_ids: Array) -> None:
        """Check on other ordinary tokens that `ids` (1, tokens) reach the output through their embeddings alone."""
        perturbed = perturb_ids(ids, self.is_fixed, self.padding_ids)
        actual = self.function(perturbed, row_ids)
        expected = self.function.predict(perturbed)
        if find_differences(actual, expected, self.function.eps).any():
            raise _create_id_error(np.abs(actual - expected).max(), row_ids[0])


def find_differences(actual: Array, expected: Array, eps: float) -> Array:
    """Return where the vectors along the last axis differ by more than rounding. NaN is reported elsewhere."""
    magnitude = np.maximum(np.abs(expected).max(axis=-1), 1.0)
    with np.errstate(invalid="ignore"):
        difference = np.abs(actual - expected).max(axis=-1)
    return difference > max(_TOLERANCE_EPS * eps, eps**_DIGIT_FRACTION) * magnitude


def require_equal_rows(actual: Array, expected: Array, row_ids: Array, eps: float) -> None:
    """Raise unless the integrated function's outputs `actual` (rows, outputs) are those of the model's own call."""
    if (is_different := find_differences(actual, expected, eps)).any():
        index = is_different.argmax()
        raise RuntimeError(
            f"For row {row_ids[index]} of X, the function that Unified IG integrates differs from the model's own "
            f"call by {np.abs(actual[index] - expected[index]).max():.3g}, so the attributions would be wrong. "
            "Select the output yourself with TextModel(TorchModel(model, output=...), tokenizer), and please "
            "report the model."
        )


def require_vector_output(shape: tuple[int, ...]) -> None:
    if len(shape) > 1:
        raise ValueError(
            f"The model's output for one text has shape {shape}, but must be one number or vector. "
            "Select the output: TextModel(TorchModel(model, output=lambda out: out[0].mean(1)), tokenizer)."
        )


def _create_padding_error(difference: float, row: int) -> ValueError:
    return ValueError(
        f"Row {row} of X and its baseline have the padding token at different positions, and the model derives "
        "something from those that cannot move along a path, such as the position that a decoder's classification "
        f"head reads. That changes the baseline's output by {difference:.3g}. Pass another token as background, such "
        "as tokenizer.unk_token or ' ', and keep the padding token out of X; or omit background."
    )


def _create_id_error(difference: float, row: int) -> ValueError:
    return ValueError(
        "The model uses token ids outside its embedding layers, as a hash router or a table indexed by id does, and "
        f"ids cannot move along a path: for row {row} of X, replacing the embeddings gives an output that is "
        f"{difference:.3g} away from the output on the replaced ids. Look such a table up with "
        "torch.nn.Embedding, or pass attribute_after with the name of a layer that follows the last use of the ids. If "
        "the model only treats the background's token specially, as some treat a mask, pass another token."
    )
