"""The batches of texts that have no background, in which each token is compared with its absence."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from unifiedig._ir import Array, Batch, Options, Outputs, Paths
from unifiedig._ir.memory import STATE_ELEMENTS, compute_batch_size
from unifiedig._networks.contract import Inputs, InvalidNetworkError, Network, NetworkTraits
from unifiedig._networks.function import AttributionPoint, NetworkFunction
from unifiedig._networks.gates import LOG_GATES, GateFunction, iter_passes, pad_outputs, to_log_gates
from unifiedig._networks.probe import Probe
from unifiedig._networks.text_padding import group_by_length, group_rows, stack_padded
from unifiedig._networks.text_spans import fix_first_text, get_span_indices
from unifiedig._networks.token_endpoints import find_differences, require_equal_rows, require_vector_output
from unifiedig._networks.tokens import INPUT_IDS, perturb_ids
from unifiedig._solvers.quadrature.gates import FIRST_NODE_COUNT

if TYPE_CHECKING:
    from unifiedig._networks.text import EncodedText, TextInput

ATTENTION_MASK = "attention_mask"
TOKEN_BACKGROUND_HINT = "Pass a token as background, such as Explainer(model, '[MASK]') or Explainer(model, ' ')."

#: Starting a pass takes about this fraction of the time of a full one, so that much padding is worth saving one.
_PASS_OVERHEAD_FRACTION = 1 / 32
#: Replacing absent tokens may change the output by this many multiples of `eps`, or this fraction of their effect.
_LEAK_EPS = 16
_LEAK_FRACTION = 1e-3
#: `NetworkTraits.batch_size` is at least this, even where one point exceeds the memory budget.
_MIN_TRAITS_BATCH_SIZE = 2


@dataclass
class GateSettings:
    """How the gated passes of one call run. The trial passes determine it."""

    #: The model gets the gates as a float attention mask, by which pooling weights the tokens. Its backbone gets the
    #: integer mask.
    gates_pooling: bool
    #: After the last attention call, only each text's first and last token are computed.
    prunes_tokens: bool = False
    #: The number of gated attention calls in the latest pass.
    attention_count: int = 0


class Gating(NamedTuple):
    """How an adapter gates the attention of its networks."""

    #: Makes a network take the optional input `LOG_GATES`.
    install: Callable[[Network, GateSettings], None]
    #: Special tokens stay fixed, also where the text itself contains them.
    special_ids: Sequence[int]
    #: How many positions later the output at a token's own position appears: 1 if a decoder reads the text.
    output_shift: int = 0


def check_gate_options(gating: Gating | None, weights: Array | None, options: Options) -> None:
    """Raise if a text model cannot be explained without a background, or an argument needs one."""
    if gating is None:
        raise ValueError(f"background is None, but this model has no default background. {TOKEN_BACKGROUND_HINT}")
    is_set = {
        "baseline_weights": weights is not None,
        "attribute_after": options.attribute_after is not None,
        "standard_error": options.standard_error,
    }
    if name := next(filter(is_set.get, is_set), None):
        raise ValueError(
            f"{name} needs a background, but background is None. Omit {name}, or pass tokens as background."
        )


class _Structure(NamedTuple):
    """What the trial passes on one row show about the network."""

    traits: NetworkTraits
    outputs: Outputs
    tokens_per_batch: int
    options: Options
    settings: GateSettings


class GatedTexts:
    """Probes the network on one X, and groups its rows into batches."""

    def __init__(self, text_input: "TextInput", gating: Gating, padding_ids: Sequence[int], options: Options) -> None:
        self._texts = [
            text._replace(is_fixed=text.is_fixed | np.isin(text.inputs[INPUT_IDS], gating.special_ids))
            for text in text_input.texts
        ]
        self._tasks = text_input.tasks
        self._count_tokens = text_input.count_tokens
        self._gating = gating
        self._padding_ids = padding_ids
        self._has_head = text_input.resolved_outputs is not None
        #: Calls a task's function that opens a network, unless it was also the last one called.
        self._open_reference = lru_cache(maxsize=1)(operator.call)
        self._structure = self._probe_with_fallbacks(options)
        self.outputs = self._structure.outputs
        if self._tasks[0].fixes_first_text or (self.outputs.output_count == 1 and not self._has_head):
            self._texts = [fix_first_text(text) for text in self._texts]

    def _probe_with_fallbacks(self, options: Options) -> _Structure:
        """Some models take only one text at a time, and some take only an integer attention mask."""
        pooling_choices = [self._tasks[0].pools_tokens] if self._has_head else [True, False]
        attempts = [
            (replace(options, gradient_batch_size=batch_size), gates_pooling)
            for gates_pooling in pooling_choices
            for batch_size in dict.fromkeys([options.gradient_batch_size, 1])
        ]
        for attempt in attempts[:-1]:
            with suppress(Exception):
                return self._probe_network(*attempt)
        return self._probe_network(*attempts[-1])

    def _probe_network(self, options: Options, gates_pooling: bool) -> _Structure:
        """Run the cheapest row that has a token to test, alone and in one batch with its baseline."""
        row = min(
            range(len(self._texts)), key=lambda row: (not self._find_unscored(row).any(), self._count_tokens(row))
        )
        text = self._texts[row]
        network = self._tasks[row].open_network()
        if not self._has_head:
            # A function's modules are known only once it has run.
            network.observe({key: part[None] for key, part in text.inputs.items()})
        settings = GateSettings(gates_pooling)
        self._gating.install(network, settings)

        is_unscored = self._find_unscored(row)
        pair = {key: np.stack([part, part]) for key, part in text.inputs.items()}
        pair[LOG_GATES] = to_log_gates(np.stack([~is_unscored, np.ones_like(is_unscored)]).astype(np.float32))
        probe = Probe(network, pair, options)
        point = AttributionPoint((len(text.tokens),), LOG_GATES)
        traits = probe.measure_traits([point])
        require_vector_output(probe.output_shape)
        outputs = probe.infer_outputs([point], traits.eps)
        if is_unscored.any():
            self._require_absence(probe, pair, is_unscored, traits.eps)
            if not self._has_head or self._tasks[row].pools_tokens:
                _try_pruning(probe, pair, settings, traits.eps)
        point_count = traits.batch_size if traits.batch_size > _MIN_TRAITS_BATCH_SIZE else 1
        return _Structure(traits, outputs, point_count * self._count_tokens(row), options, settings)

    def _find_unscored(self, row: int) -> Array:
        """Return a mask of the moving tokens that can reach the output only through attention or pooling."""
        is_unscored = ~self._texts[row].is_fixed
        # A head may read the first or the last position.
        scored = np.array([0, len(is_unscored) - 1, *self._tasks[row].scored_positions])
        is_unscored[scored] = False
        is_unscored[(scored - self._gating.output_shift).clip(min=0)] = False
        return is_unscored

    def _require_absence(self, probe: Probe, pair: Inputs, is_absent: Array, eps: float) -> None:
        """Raise if the output depends on the ids of the tokens `is_absent`, whose gates are 0 in row 0 of `pair`."""
        closed = {key: part[:1] for key, part in pair.items()}
        replaced = closed | {INPUT_IDS: perturb_ids(closed[INPUT_IDS], ~is_absent, self._padding_ids)}
        expected, actual = (np.ravel(probe.network.evaluate(inputs, {})) for inputs in (closed, replaced))
        leak = np.abs(actual - expected).max()
        if leak > _compute_leak_limit(np.array([expected, np.ravel(probe.single_row.outputs)]), eps):
            raise InvalidNetworkError(
                "background is None, which masks tokens in attention, but the model also passes tokens on by other "
                f"means: replacing masked tokens changes its output by {leak:.3g}. Recurrent, state-space and "
                f"convolutional layers do so, as does pooling that ignores attention_mask. {TOKEN_BACKGROUND_HINT}"
            )

    def iter_batches(self, output_counts: Sequence[int], max_output_count: int) -> Iterator[Batch]:
        """Yield batches of rows that have one network and similar lengths. `output_counts` has one entry per row."""
        structure = self._structure
        can_pad = ATTENTION_MASK in self._texts[0].inputs and structure.options.gradient_batch_size != 1
        max_padding = _PASS_OVERHEAD_FRACTION * structure.tokens_per_batch / FIRST_NODE_COUNT

        def get_network_key(row: int) -> tuple[Callable[[], Network], int]:
            task = self._tasks[row]
            return task.open_shared_network or task.open_network, output_counts[row]

        for rows in group_rows(range(len(self._texts)), get_network_key):
            open_network, output_count = get_network_key(rows[0])
            network = open_network()
            self._gating.install(network, structure.settings)
            create_batch = partial(self._create_batch, network, output_count, max_output_count)
            lengths = np.array([self._count_tokens(row) for row in rows])
            for similar_rows in group_by_length(rows, lengths, max_padding) if can_pad else self._group_unpadded(rows):
                yield from self._create_verified_batches(create_batch, similar_rows)

    def _group_unpadded(self, row_ids: Array) -> list[Array]:
        """Partition `row_ids` into arrays of rows with one task and one length."""
        return group_rows(row_ids, lambda row: (self._tasks[row], len(self._texts[row].tokens)))

    def _create_verified_batches(self, create_batch: Callable[[Array], Batch], row_ids: Array) -> Iterator[Batch]:
        """Yield one batch, or unpadded and unpruned ones if either changes the model's output or makes it fail."""
        settings = self._structure.settings
        unpadded = self._group_unpadded(row_ids)
        batch = None
        if len(unpadded) > 1 or settings.prunes_tokens:
            with suppress(Exception):  # Any failure that has another cause recurs below.
                batch = create_batch(row_ids)
        settings.prunes_tokens &= batch is not None
        yield from map(create_batch, unpadded) if batch is None else [batch]

    def _create_function(
        self, network: Network, output_count: int, row_ids: Array, inputs: Inputs, logit_count: int
    ) -> NetworkFunction:
        """Return `network` as a function of the log gates of the rows `row_ids`, which have `inputs`."""
        structure = self._structure
        batch_size = min(
            compute_batch_size(max(map(self._count_tokens, row_ids)), structure.tokens_per_batch),
            compute_batch_size(logit_count, STATE_ELEMENTS),
        )
        point = AttributionPoint(inputs[INPUT_IDS].shape[1:], LOG_GATES)
        traits = replace(structure.traits, batch_size=batch_size)
        max_batch_size = structure.options.gradient_batch_size
        return NetworkFunction(
            network, [point], traits, output_count, inputs | {LOG_GATES: None}, max_batch_size, row_ids=row_ids
        )

    def _stack_inputs(self, row_ids: Array) -> Inputs:
        """Return the token inputs of the rows `row_ids`, padded on the right."""
        fill_values = {INPUT_IDS: next(iter(self._padding_ids), 0)}
        return {
            key: stack_padded([self._texts[row].inputs[key] for row in row_ids], fill_values.get(str(key), 0))
            for key in self._texts[0].inputs
        }

    def _stack_targets(self, row_ids: Array) -> Inputs:
        tasks = [self._tasks[row] for row in row_ids]
        return {key: stack_padded([task.target_inputs[key] for task in tasks], -1) for key in tasks[0].target_inputs}

    def _predict_unpadded(self, output_count: int, row_ids: Array, is_visible: Array | None = None) -> Array:
        """Return the outputs of the model's own call, with `is_visible` (rows, tokens) as attention mask if given."""
        outputs = np.empty((len(row_ids), output_count))
        for rows in self._group_unpadded(row_ids):
            task = self._tasks[rows[0]]
            indices = np.searchsorted(row_ids, rows)
            inputs = self._stack_inputs(rows)
            if is_visible is not None:
                inputs[ATTENTION_MASK] *= is_visible[indices, : inputs[INPUT_IDS].shape[1]]
            reference = self._open_reference(task.open_reference or task.open_network)
            plain = self._create_function(reference, output_count, rows, inputs, task.reference_logit_count)
            outputs[indices] = plain.predict(inputs)
        return outputs

    def _create_batch(self, network: Network, output_count: int, max_output_count: int, row_ids: Array) -> Batch:
        """Raises unless the gated network, with all gates at 1, reproduces the model's call on each text alone."""
        texts = [self._texts[row] for row in row_ids]
        expected = self._predict_unpadded(output_count, row_ids)

        inputs = self._stack_inputs(row_ids) | self._stack_targets(row_ids)
        logit_count = max(self._tasks[row].logit_count for row in row_ids)
        gated = self._create_function(network, output_count, row_ids, inputs, logit_count)
        baselines = stack_padded([text.is_fixed for text in texts], True).astype(float)
        open_gates = np.ones_like(baselines)
        baseline_outputs = gated(to_log_gates(baselines), row_ids)
        actual, open_derivatives = self._evaluate_open_gates(gated, row_ids)
        require_equal_rows(actual, expected, row_ids, gated.eps)
        if self._tasks[row_ids[0]].pools_tokens:
            self._verify_masked_outputs(gated, row_ids, baselines, baseline_outputs)

        endpoints = np.array([pad_outputs(part, max_output_count) for part in (baseline_outputs, expected)])
        function = GateFunction(
            gated, max_output_count, row_ids, endpoints, _get_unit_indices(texts), open_derivatives=open_derivatives
        )
        paths = Paths(open_gates, baselines, np.ones(len(row_ids)), row_ids, paired=True)
        predict = partial(np.copy, endpoints[1])
        return Batch(function, paths, predict, endpoints[0][:, None], is_translated=False, diagnose=function.diagnose)

    def _evaluate_open_gates(self, gated: NetworkFunction, row_ids: Array) -> tuple[Array, Array | None]:
        """Return the outputs with all gates at 1, and their derivatives if quadrature will need all of them."""
        log_gates = np.zeros((len(row_ids), gated.n_inputs))
        if gated.n_outputs > 1 or self._structure.options.n_steps is not None:
            return gated(log_gates, row_ids), None
        with gated.device.activate():
            outputs, derivatives = zip(*iter_passes(gated, gated, log_gates, row_ids), strict=True)
        return np.concatenate(outputs), np.concatenate(derivatives)

    def _verify_masked_outputs(
        self, gated: NetworkFunction, row_ids: Array, baselines: Array, baseline_outputs: Array
    ) -> None:
        """Raise unless closing the gates has the effect of masking the tokens in the model's own call.

        No mask represents a closed gate at a position that may be read. So those gates are opened, in the rows whose
        `baselines` (rows, tokens) close one.
        """
        is_visible = stack_padded([~self._find_unscored(row) for row in row_ids], True)
        is_opened = (is_visible != baselines).any(axis=1)
        actual = baseline_outputs.copy()
        actual[is_opened] = gated(to_log_gates(is_visible[is_opened].astype(float)), row_ids[is_opened])
        expected = self._predict_unpadded(gated.n_outputs, row_ids, is_visible)
        if (is_different := find_differences(actual, expected, gated.eps)).any():
            raise InvalidNetworkError(
                f"background is None, which masks tokens in attention, but for row {row_ids[is_different][0]} of X the "
                f"result is {np.abs(actual - expected)[is_different][0].max():.3g} away from the model's own output "
                "with that attention_mask. The model may derive positions from the mask, or pool in a module that "
                f"treats it differently. {TOKEN_BACKGROUND_HINT}"
            )


def _compute_leak_limit(outputs: Array, eps: float) -> float:
    """Return the largest negligible change in `outputs` (2, outputs), which are those at closed and at open gates."""
    closed, opened = outputs
    return max(_LEAK_EPS * eps * np.abs(closed).max(), _LEAK_FRACTION * np.abs(opened - closed).max())


def _try_pruning(probe: Probe, pair: Inputs, settings: GateSettings, eps: float) -> None:
    """Set `settings.prunes_tokens` if it leaves the outputs unchanged on `pair`, a row with closed and open gates."""
    if probe.size == 1:
        return
    expected = np.reshape(probe.row_pair.outputs, (2, -1))
    settings.prunes_tokens = True
    actual = np.reshape(probe.network.evaluate(pair, {}), (2, -1))
    settings.prunes_tokens = bool(np.abs(actual - expected).max() <= _compute_leak_limit(expected, eps))


def _get_unit_indices(texts: Sequence["EncodedText"]) -> Array | None:
    """Return each token's span index, shape (texts, tokens), or None if the call has no `spans`."""
    if texts[0].source.selected_ranges is None:
        return None
    return stack_padded([get_span_indices(text) for text in texts], -1)
