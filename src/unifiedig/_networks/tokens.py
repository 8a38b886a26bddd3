"""A network as a function of a text's token ids, integrated along each token's straight path of embeddings.

Each gradient is reduced on the model's device to one derivative per token, so a quadrature node takes little memory.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unifiedig._ir import (
    Array,
    Differentiable,
    Estimate,
    Function,
    Matrix,
    OpaqueFunction,
    Options,
    Outputs,
    Paths,
    Pullback,
    Solver,
    as_differentiable,
)
from unifiedig._ir.device import HOST, Device
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.memory import STATE_ELEMENTS, compute_batch_size
from unifiedig._networks.arrays import take_rows
from unifiedig._networks.contract import Inputs
from unifiedig._networks.function import NetworkFunction
from unifiedig._solvers.quadrature.rule import BisectionDefaults, QuadratureRule
from unifiedig._solvers.quadrature.segments import Segments

INPUT_IDS = "input_ids"
#: Stands for the zero embedding among a baseline's ids.
ZERO_EMBEDDING_ID = -1
#: The token index of an embedding vector that belongs to no token of the text, such as a continuation's.
NO_TOKEN = -1
#: A network is expensive to run if its embeddings have this size, or a text's embeddings this many elements.
_LARGE_EMBEDDING_SIZE = 128
_LARGE_ELEMENT_COUNT = 2048
_MAX_OUTPUTS = 4096

#: A language model's attention can change within a thousandth of a path, and each node is expensive.
_TOTAL_SCORE_DEFAULTS = BisectionDefaults(
    rtol=0.02,
    completeness_rtol=0.04,
    node_limit=1025,
    hint="The model is very steep on these paths; try another token as background, and run it in float32.",
)
#: With `per_token`, each output has a tolerance relative to its values, which are mostly small relative to the total's.
_PER_TOKEN_DEFAULTS = _TOTAL_SCORE_DEFAULTS._replace(rtol=0.04, completeness_rtol=0.08)


class PointLayout(NamedTuple):
    """How the vectors of one attribution point belong to a text's tokens."""

    #: The token index of each vector, or `NO_TOKEN`.
    token_indices: Array
    #: The vectors embed position ids, which count the tokens other than padding.
    holds_positions: bool


def select_ordinary_ids(padding_ids: Sequence[int]) -> Array:
    """Return the two smallest ids that are not padding."""
    return np.setdiff1d(np.arange(len(padding_ids) + 2), padding_ids)[:2]


def perturb_ids(ids: Array, is_fixed: Array, padding_ids: Sequence[int]) -> Array:
    """Replace each moving id in `ids` (..., tokens) by another one, without adding or removing a padding token."""
    candidates = select_ordinary_ids(padding_ids)
    neighbors = np.where(ids == candidates[0], candidates[1], candidates[0])
    neighbors = np.where((ids > 0) & ~np.isin(ids - 1, padding_ids), ids - 1, neighbors)
    return np.where(is_fixed | np.isin(ids, padding_ids), ids, neighbors)


class TokenFunction(OpaqueFunction):
    """From token ids to outputs: the ids give the embeddings, and all else stays at a row's value.

    Parameters
    ----------
    network
        The function of the embeddings that is integrated.
    reference
        Its `predict` is the model's own call.
    inputs
        The inputs of the rows `row_ids`, which differ only in their token ids.
    layouts
        One for each attribution point of `network`.
    padding_ids
        The ids that position ids do not count.
    outputs
        Outputs beyond the network's output count are zero, for rows whose continuations are shorter than others'.
    """

    def __init__(
        self,
        network: NetworkFunction,
        reference: NetworkFunction,
        inputs: Inputs,
        row_ids: Array,
        layouts: Sequence[PointLayout],
        padding_ids: Sequence[int],
        outputs: Outputs,
    ) -> None:
        self._network = network
        self._reference = reference
        self._inputs = inputs
        self._row_ids = row_ids
        self._layouts = list(zip(network.reads, layouts, strict=True))
        self._padding_ids = padding_ids
        self._is_language_model = outputs.resolved is not None
        self.n_inputs = inputs[INPUT_IDS].shape[1]
        self.n_outputs = outputs.output_count
        self.eps = network.eps

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        assert row is not None
        return self._pad_outputs(self._network(self._embed_ids(x, row), row))

    def predict(self, ids: Array) -> Array:
        """Return the outputs of the model's own call on `ids` (n, tokens)."""
        inputs = take_rows(self._inputs, np.zeros(len(ids), int)) | {INPUT_IDS: ids}
        return self._pad_outputs(self._reference.predict(inputs))

    def diagnose(self, row_ids: Array) -> str | None:
        """Return a sentence on what blocks the gradient at the first of the rows `row_ids`, or None."""
        row_ids = row_ids[:1]
        ids = self._inputs[INPUT_IDS][np.searchsorted(self._row_ids, row_ids)]
        cause = self._network.diagnose(self._embed_ids(ids, row_ids), row_ids)
        return cause and f"{cause} It is in completeness_error; pass check_completeness=False to accept it."

    def _pad_outputs(self, values: Array) -> Array:
        missing_count = self.n_outputs - self._network.n_outputs
        return np.pad(values, [(0, missing_count if axis == 1 else 0) for axis in range(values.ndim)])

    def _embed_ids(self, ids: Array, row_ids: Array) -> Array:
        """Return the concatenated embeddings of `ids` (n, tokens), shape (n, elements)."""
        ids = ids.astype(int)
        inputs = take_rows(self._inputs, np.searchsorted(self._row_ids, row_ids)) | {INPUT_IDS: ids.clip(min=0)}
        embeddings = self._network.compute_points(inputs)
        if (ids == ZERO_EMBEDDING_ID).any():
            for columns, (token_indices, _) in self._layouts:
                is_zero = (ids == ZERO_EMBEDDING_ID)[:, token_indices] & (token_indices != NO_TOKEN)
                block = embeddings[:, columns]
                block[is_zero.repeat(block.shape[1] // len(token_indices), axis=1)] = 0
        return embeddings

    def _create_rule(self, options: Options, *, kinked: bool) -> QuadratureRule:
        # Whether positions are attribution points depends on the other rows, which must not affect the rule.
        layouts = [(columns, layout) for columns, layout in self._layouts if not layout.holds_positions]
        element_count = sum(columns.stop - columns.start for columns, _ in layouts)
        vector_count = sum(len(layout.token_indices) for _, layout in layouts)
        wide = element_count > _LARGE_ELEMENT_COUNT or element_count >= _LARGE_EMBEDDING_SIZE * vector_count
        defaults = None
        if wide and self._is_language_model:
            defaults = _PER_TOKEN_DEFAULTS if self._network.n_outputs > 1 else _TOTAL_SCORE_DEFAULTS
        return QuadratureRule(
            options,
            self.eps,
            self.n_inputs,
            kinked=kinked,
            is_discontinuous=False,
            wide=wide,
            bisection_defaults=defaults,
        )

    def create_solver(self, behind: Sequence[Function], options: Options) -> Solver:
        network = self._network
        is_padded = network.n_outputs < self.n_outputs
        function = network if is_padded else chain(network, *behind)
        if function.n_outputs > _MAX_OUTPUTS:
            raise ValueError(f"Each of the model's {function.n_outputs} outputs costs a backward pass; pass a target.")
        gradient_size = function.n_outputs * max(network.n_inputs, network.n_outputs)
        batch_size = min(compute_batch_size(gradient_size, STATE_ELEMENTS), network.batch_size)
        rule = self._create_rule(options, kinked=function.has_kinks)

        def attribute(paths: Paths) -> Estimate:
            rows = paths.expand_rows(paths.row_ids)
            baseline_ids = paths.expand_baselines(paths.baselines)
            start = self._embed_ids(baseline_ids, rows)
            step = paths.expand_rows(self._embed_ids(paths.rows, paths.row_ids)) - start
            is_padding = np.isin([baseline_ids, paths.expand_rows(paths.rows)], self._padding_ids)
            changes_padding = is_padding[0] != is_padding[1]
            ones = np.ones((paths.path_count, self.n_inputs))
            with network.device.activate(), np.errstate(invalid="ignore", over="ignore"):
                on_paths = _PathFunction(function, network.device, start, step, rows, self._layouts, changes_padding)
                segments = Segments(on_paths, HOST, batch_size, np.zeros_like(ones), ones, np.arange(paths.path_count))
                integral = rule.integrate(segments, ones, None, paths)
                values = self._pad_outputs(integral.jacobian) if is_padded else integral.jacobian
                return rule.build_estimate(values, integral, paths)

        # A block holds the start and the step of each path.
        block_size = compute_batch_size(2 * gradient_size)
        return Solver(rule.method, attribute, block_size, rule.completeness_rtol, rule.hint, is_thread_safe=False)


class _PathFunction(Differentiable):
    """A function of the fraction of its path that each token has covered. All tokens move together.

    `start` and `step` have shape (paths, elements), and `rows` holds each path's row of X. `layouts` pairs each
    attribution point's columns with its layout. `changes_padding` (paths, tokens) is True where exactly one endpoint
    has a padding token. In `pullback`, `row` is the index of a path.
    """

    def __init__(
        self,
        function: Function,
        device: Device,
        start: Array,
        step: Array,
        rows: Array,
        layouts: Sequence[tuple[slice, PointLayout]],
        changes_padding: Array,
    ) -> None:
        self._function = as_differentiable(function)
        self._device = device
        self._start = device.to_device(start)
        self._step = device.to_device(step)
        self._rows = rows
        self._layouts = layouts
        self._changes_padding = changes_padding
        self.n_inputs = changes_padding.shape[1]
        self.n_outputs = function.n_outputs

    def pullback(self, x: Matrix, row: Array | None = None) -> tuple[Array, Pullback]:
        assert row is not None
        device = self._device
        step = device.take(self._step, row)
        points = device.take(self._start, row) + device.to_device(x[:, :1]) * step
        outputs, backward = self._function.pullback(points, self._rows[row])

        def compute_token_derivatives(seeds: Array) -> Array:
            by_element = backward(seeds) * step[:, None]
            derivatives = np.zeros((*seeds.shape[:2], self.n_inputs))
            for columns, (token_indices, holds_positions) in self._layouts:
                vectors = device.xp.reshape(by_element[:, :, columns], (*seeds.shape[:2], len(token_indices), -1))
                by_vector = device.to_host(device.xp.sum(vectors, 3))
                by_token = np.zeros((*seeds.shape[:2], self.n_inputs + 1))  # The last entry collects `NO_TOKEN`.
                np.add.at(by_token.T, token_indices, by_vector.T)
                if holds_positions:
                    by_token = _attribute_positions(by_token, self._changes_padding[row])
                derivatives += by_token[..., :-1]
            return derivatives

        return outputs, compute_token_derivatives


def _attribute_positions(derivatives: Array, changes_padding: Array) -> Array:
    """Reassign the `derivatives` (n, outputs, tokens + 1) in position embeddings to the tokens that move them.

    A token in `changes_padding` (n, tokens) moves its own position. Any other position, including those after the
    text in the last entry, is shifted equally by each such token before it.
    """
    is_cause = np.pad(changes_padding, [(0, 0), (0, 1)])[:, None]
    shares = np.where(is_cause, 0.0, derivatives / is_cause.cumsum(axis=2).clip(min=1))
    later_shares = shares[..., ::-1].cumsum(axis=2)[..., ::-1]
    return np.where(is_cause, derivatives + later_shares, 0.0)
