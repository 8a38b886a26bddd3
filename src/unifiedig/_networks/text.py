"""Requests to explain a network on strings, with one value per token."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unifiedig._inputs.background import normalize_weights
from unifiedig._inputs.feature_names import NO_COLUMNS_ERROR
from unifiedig._inputs.frames import to_table
from unifiedig._ir import (
    Array,
    AssembledResult,
    Batch,
    CallArguments,
    Options,
    Outputs,
    Paths,
    ResultChunk,
    iter_chunks,
)
from unifiedig._ir.memory import STATE_ELEMENTS, compute_batch_size
from unifiedig._ir.outputs import ResolvedOutputs
from unifiedig._ir.request import InputInfo
from unifiedig._networks.attribution_points import find_layer_point
from unifiedig._networks.contract import NO_OFFSET, Inputs, LayerOutput, Network, NetworkTraits
from unifiedig._networks.function import AttributionPoint, NetworkFunction
from unifiedig._networks.gated_text import GatedTexts, Gating, check_gate_options
from unifiedig._networks.probe import Probe
from unifiedig._networks.text_spans import (
    TextSource,
    collect_text_fields,
    fix_pair_segment,
    join_pair_background,
    split_pair_background,
)
from unifiedig._networks.token_endpoints import EndpointVerifier, require_vector_output
from unifiedig._networks.tokens import (
    INPUT_IDS,
    NO_TOKEN,
    ZERO_EMBEDDING_ID,
    PointLayout,
    TokenFunction,
    perturb_ids,
    select_ordinary_ids,
)

#: Offsets at which an embedding call may read the text. A decoder reads it one position late.
_SHIFTS = 0, 1


class EncodedText(NamedTuple):
    """One row of X after tokenization. Each array and list has one entry per token."""

    #: The network's inputs, without a sample axis. The token ids are under `INPUT_IDS`.
    inputs: Inputs
    #: True for tokens that do not move along the path, such as those that the tokenizer added.
    is_fixed: Array
    tokens: list[str]
    #: The text split at token boundaries, whitespace included.
    pieces: list[str]
    #: As in `AssembledResult.spans`.
    spans: Array | None
    source: TextSource = TextSource()


@dataclass(frozen=True, eq=False)
class TextTask:
    """What is computed from a text, such as one continuation's log-probability.

    Rows can share a batch if they have the same instance or, without a background, the same `open_shared_network`.
    """

    #: Creates the network that is integrated.
    open_network: Callable[[], Network]
    #: Creates a network with the same outputs from the model's plain call. None if `open_network` already is that.
    open_reference: Callable[[], Network] | None = None
    #: Creates a network that has the outputs of `open_network` if it gets `target_inputs` as further inputs.
    open_shared_network: Callable[[], Network] | None = None
    #: One-dimensional arrays of non-negative integers. In a batch, they are padded on the right with -1.
    target_inputs: Inputs = field(default_factory=dict)
    #: Number of leading tokens that the integrated network takes from a cache and does not embed.
    cached_token_count: int = 0
    #: Number of tokens that the network reads in addition to those of the text.
    extra_token_count: int = 0
    #: Number of vocabulary logits per text in the integrated network, and in the reference.
    logit_count: int = 0
    reference_logit_count: int = 0
    #: The tokens whose own output positions are scored, and which therefore act even when their gates are closed.
    scored_positions: tuple[int, ...] = ()
    #: Without a background, the first text of a pair stays fixed.
    fixes_first_text: bool = False
    #: The network pools the tokens by its attention mask, although its outputs are resolved as a head's are.
    pools_tokens: bool = False


class TextInput(NamedTuple):
    """One X after tokenization, with one task for each row."""

    texts: list[EncodedText]
    tasks: list[TextTask]
    row_labels: pd.Index | None
    resolved_outputs: ResolvedOutputs | None = None

    def count_tokens(self, row: int) -> int:
        """Return the number of tokens that one pass reads for `row`."""
        task = self.tasks[row]
        return len(self.texts[row].tokens) - task.cached_token_count + task.extra_token_count


@dataclass(frozen=True)
class TextNetwork:
    """What an adapter returns for a network with its tokenizer."""

    #: Raises if the model cannot be explained with the options.
    open_network: Callable[[], Network]
    read_input: Callable[[Any, CallArguments], TextInput]
    #: Raises ValueError for a string that is not one token.
    get_token_id: Callable[[str], int]
    #: Ids from which the model may derive its attention mask, its positions or the token that it pools.
    padding_ids: tuple[int, ...] = ()
    #: None if the model needs a background.
    gating: Gating | None = None

    def bind(self, background: Any, weights: Any, options: Options) -> "BoundTextModel":
        return BoundTextModel(self, background, weights, options)


class BoundTextModel:
    outputs: Outputs | None = None

    def __init__(self, model: TextNetwork, background: Any, weights: Array | None, options: Options) -> None:
        self.model = model
        self.options = options
        model.open_network()
        if options.feature_names is not None:
            raise ValueError(NO_COLUMNS_ERROR.format("this model takes texts"))
        if options.paired:
            raise ValueError(
                "A text's baselines are tokens that all rows share, so paired=True does not apply; omit paired."
            )
        self._fixed_segment, background = split_pair_background(background)
        self.background: Any = None
        if background is None:
            check_gate_options(model.gating, weights, options)
            return

        is_zero = isinstance(background, Real) and background == 0
        if is_zero and options.attribute_after is not None:
            raise ValueError("With attribute_after, background must be a token such as '[PAD]', not 0.")
        expected = "a token such as '[PAD]', a list of tokens, or 0 for the zero embedding"
        tokens = [] if is_zero else list(read_strings(background, "background", expected)[0][:, 0])
        self.background = join_pair_background(self._fixed_segment, tokens or 0)
        ids = np.array([model.get_token_id(token) for token in tokens] or [ZERO_EMBEDDING_ID])
        self.ids, inverse = np.unique(ids, return_inverse=True)
        weights = np.bincount(inverse, normalize_weights(weights, len(ids)))
        self.ids = self.ids[weights > 0]
        self.weights = weights[weights > 0]

    def create_request(self, X: Any, arguments: CallArguments) -> "TextRequest":
        if arguments.offset is not None:
            raise ValueError(NO_OFFSET)
        text_input = self.model.read_input(X, arguments)
        return TextRequest(self, text_input._replace(texts=fix_pair_segment(text_input.texts, self._fixed_segment)))


def read_strings(data: Any, argument: str, expected: str, *, pairs: bool = False) -> tuple[Array, Any]:
    """Return the strings in `data`, shape (rows, 1) or with `pairs` (rows, 2), and the index of a frame.

    `argument` and `expected` are the parameter's name and its valid forms, for error messages.
    """
    table = to_table(data, argument, documents=True)
    if table.shape[1] > 1 + pairs:
        raise ValueError(f"{argument} must be {expected}, but has {table.shape[1]} columns.")
    texts = np.asarray(table, object)
    for (row, _), text in np.ndenumerate(texts):
        if not isinstance(text, str):
            raise ValueError(f"{argument} must be {expected}, but row {row} is {text!r:.40}.")
    return texts, table.index if isinstance(table, pd.DataFrame) else None


def read_texts(X: Any, expected: str, *, pairs: bool = False) -> tuple[Array, Any]:
    """Apply `read_strings` to X, in which a tuple of two strings is one pair."""
    if isinstance(X, tuple) and len(X) == 2 and all(isinstance(text, str) for text in X):
        if not pairs:
            raise ValueError(
                f"X is a tuple of two strings, which is one pair, but this model takes {expected}. Pass list(X) to "
                "explain two texts."
            )
        X = [X]
    return read_strings(X, "X", expected, pairs=pairs)


class _Structure(NamedTuple):
    """What the trial passes on one row show about the network."""

    #: The attribution points, each with the position at which the text starts in it.
    shifts: dict[AttributionPoint, int]
    #: Those of them that embed position ids.
    position_points: Collection[AttributionPoint]
    traits: NetworkTraits
    outputs: Outputs
    tokens_per_batch: int
    max_batch_size: int | None


class TextRequest:
    def __init__(self, bound_model: BoundTextModel, text_input: TextInput) -> None:
        self._bound_model = bound_model
        self._texts, self._tasks, self._index, resolved = text_input
        self._count_tokens = text_input.count_tokens
        self.n_rows = len(self._texts)
        self.n_values = sum(len(text.tokens) for text in self._texts)

        options = replace(bound_model.options, output_kind="regression") if resolved else bound_model.options
        model = bound_model.model
        self._gated_texts = None
        if bound_model.background is None and model.gating is not None:
            self._gated_texts = GatedTexts(text_input, model.gating, model.padding_ids, options)
            self.outputs = self._gated_texts.outputs
        else:
            self._structure = self._probe_with_fallback(options)
            self.outputs = self._structure.outputs

        self._output_counts = [self.outputs.output_count] * self.n_rows
        if resolved:
            self._output_counts = [len(names) for names in resolved.names]
            self.outputs = replace(self.outputs, output_count=max(self._output_counts), labels=None, resolved=resolved)

    def _probe_with_fallback(self, options: Options) -> _Structure:
        try:
            return self._probe_network(options)
        except Exception:
            if options.gradient_batch_size == 1:
                raise
            # Some models are defined for one text at a time, which is how a pipeline calls them: a decoder's
            # classification head without a padding token, or an adapter that averages over the batch.
            return self._probe_network(replace(options, gradient_batch_size=1))

    def _probe_network(self, options: Options) -> _Structure:
        """Run the cheapest row that has a moving token, alone and in one batch with its baseline."""
        row = min(range(self.n_rows), key=lambda row: (self._texts[row].is_fixed.all(), self._count_tokens(row)))
        text = self._texts[row]
        task = self._tasks[row]
        pair = {key: np.stack([part, part]) for key, part in text.inputs.items()}
        pair[INPUT_IDS][0] = self._get_baseline_ids(text)[0].clip(min=0)
        probe = Probe(task.open_network(), pair, options)

        position_points = []
        if options.attribute_after is None:
            padding_ids = self._bound_model.model.padding_ids
            shifts = _find_embedding_points(probe, text, task.cached_token_count, padding_ids)
            if self._changes_padding():
                position_points = _find_position_points(probe, text, padding_ids)
                shifts |= dict.fromkeys(position_points, 0)
        else:
            shifts = {find_layer_point(probe, options.attribute_after): 0}
        self._resize_points(shifts, row, probe.single_row.layer_outputs)
        traits = probe.measure_traits(list(shifts))
        require_vector_output(probe.output_shape)
        outputs = probe.infer_outputs(list(shifts), traits.eps)
        tokens_per_batch = traits.batch_size * self._count_tokens(row)
        return _Structure(shifts, position_points, traits, outputs, tokens_per_batch, options.gradient_batch_size)

    def _changes_padding(self) -> bool:
        """Return whether any path runs between token ids of which one is padding."""
        bound_model = self._bound_model
        moving_ids = np.concatenate([text.inputs[INPUT_IDS][~text.is_fixed] for text in self._texts])
        if ZERO_EMBEDDING_ID in bound_model.ids or not len(moving_ids):
            return False
        return bool(np.isin(np.r_[bound_model.ids, moving_ids], bound_model.model.padding_ids).any())

    def _get_baseline_ids(self, text: EncodedText) -> Array:
        """Return shape (baselines, tokens). `ZERO_EMBEDDING_ID` stands for the zero embedding."""
        return np.where(text.is_fixed, text.inputs[INPUT_IDS], self._bound_model.ids[:, None])

    def _resize_points(
        self, shifts: dict[AttributionPoint, int], row: int, layer_outputs: Sequence[LayerOutput]
    ) -> tuple[list[AttributionPoint], list[Array]]:
        """Return the attribution points at the length of `row`, and for each the token index of every vector."""
        layer = self._bound_model.options.attribute_after
        token_count = len(self._texts[row].tokens)
        points = []
        token_indices = []
        for point, shift in shifts.items():
            assert point.layer_output_index is not None
            length = layer_outputs[point.layer_output_index].values.size // prod(point.shape[1:])
            if layer is not None and length != token_count:
                raise ValueError(
                    f"attribute_after={layer!r} names a layer without one output per token of X; name an earlier one. "
                    "For a causal model, target must also be a single token."
                )
            points.append(replace(point, shape=(length, *point.shape[1:])))
            indices = np.arange(length) - shift + self._tasks[row].cached_token_count
            token_indices.append(np.where(indices < token_count, indices, NO_TOKEN))
        return points, token_indices

    def iter_batches(self) -> Iterator[Batch]:
        """Group the rows that have the same task and baselines. They have equal lengths and need no padding."""
        if self._gated_texts is not None:
            yield from self._gated_texts.iter_batches(self._output_counts, self.outputs.output_count)
            return

        groups = defaultdict(list)
        for row, (text, task) in enumerate(zip(self._texts, self._tasks, strict=True)):
            baseline = text.inputs | {INPUT_IDS: self._get_baseline_ids(text)[0]}
            key = task, text.is_fixed.tobytes(), *(part.tobytes() for part in baseline.values())
            groups[key].append(row)
        for rows in groups.values():
            yield from self._create_batches(np.array(rows))

    def _create_batches(self, row_ids: Array) -> Iterator[Batch]:
        """Yield the batches of one group of rows, with both endpoints verified."""
        bound_model = self._bound_model
        model = bound_model.model
        structure = self._structure
        first = row_ids[0]
        text = self._texts[first]
        task = self._tasks[first]
        inputs = {key: np.stack([self._texts[row].inputs[key] for row in row_ids]) for key in text.inputs}
        network = task.open_network()
        layer_output_count = 1 + max(point.layer_output_index or 0 for point in structure.shifts)
        layer_outputs = network.record_layer_outputs(
            {key: part[:1] for key, part in inputs.items()}, layer_output_count
        )
        points, token_indices = self._resize_points(structure.shifts, first, layer_outputs)

        def create_function(network: Network, logit_count: int) -> NetworkFunction:
            batch_size = min(
                compute_batch_size(self._count_tokens(first), structure.tokens_per_batch),
                compute_batch_size(logit_count, STATE_ELEMENTS),
            )
            traits = replace(structure.traits, batch_size=batch_size)
            output_count = self._output_counts[first]
            return NetworkFunction(
                network, points, traits, output_count, inputs, structure.max_batch_size, row_ids=row_ids
            )

        integrated = create_function(network, task.logit_count)
        reference = create_function(task.open_reference(), task.reference_logit_count) if task.open_reference else None
        layouts = [
            PointLayout(indices, point in structure.position_points)
            for point, indices in zip(structure.shifts, token_indices, strict=True)
        ]
        function = TokenFunction(
            integrated, reference or integrated, inputs, row_ids, layouts, model.padding_ids, self.outputs
        )
        # What bypasses the layer of `attribute_after` stays at the row's value, so no token ids give that baseline.
        checks_baselines = bound_model.options.attribute_after is None
        verifier = EndpointVerifier(function, text.is_fixed, model.padding_ids, checks_baselines)

        baselines = self._get_baseline_ids(text)
        for span in iter_chunks(len(row_ids), max(1, integrated.compute_rows_per_batch(1) // len(baselines))):
            paths = Paths(inputs[INPUT_IDS][span], baselines, bound_model.weights, row_ids[span])
            row_outputs, baseline_outputs = verifier.compute_outputs(paths)
            predict = partial(np.copy, row_outputs)
            yield Batch(function, paths, predict, baseline_outputs, is_translated=False, diagnose=function.diagnose)

    def assemble_result(self, pieces: Iterable[ResultChunk], output_shape: tuple[int, ...]) -> AssembledResult:
        texts = self._texts
        values = np.empty(self.n_rows, object)
        data = np.empty(self.n_rows, object)
        for row_ids, block, _ in pieces:
            for row, padded in zip(row_ids, block, strict=True):
                row_values = padded[: self._output_counts[row]] if self.outputs.resolved else padded
                row_values = row_values[:, : len(texts[row].tokens)]
                values[row] = (row_values.T if output_shape else row_values[0]).copy()
                data[row] = np.array(texts[row].tokens, object)
        inputs = {key: InputInfo(str(key), key != INPUT_IDS) for key in texts[0].inputs}
        return AssembledResult(
            values, data, [text.pieces for text in texts], self._index, inputs, **collect_text_fields(texts)
        )


def _find_embedding_points(
    probe: Probe, text: EncodedText, cached_token_count: int, padding_ids: Sequence[int]
) -> dict[AttributionPoint, int]:
    """Return the embedding calls that look up `text`, each with the position at which the text starts in it.

    A continuation may repeat the text, so a call must also follow a change of the ids.
    """
    embedded = slice(cached_token_count, None)
    ids = text.inputs[INPUT_IDS]
    is_moving = ~text.is_fixed | text.is_fixed.all()
    candidates = [
        (index, shift)
        for index, layer_output in enumerate(probe.single_row.layer_outputs)
        for shift in _SHIFTS
        if _matches_ids(layer_output, ids[embedded], is_moving[embedded], shift) and probe.find_attribution_point(index)
    ]
    if text.is_fixed.all():
        candidates = candidates[:1]
    elif len(candidates) > 1:
        perturbed = perturb_ids(ids, text.is_fixed, padding_ids)
        layer_outputs = probe.network.record_layer_outputs(
            probe.row | {INPUT_IDS: perturbed[None]}, candidates[-1][0] + 1
        )
        candidates = [
            (index, shift)
            for index, shift in candidates
            if _matches_ids(layer_outputs[index], perturbed[embedded], is_moving[embedded], shift)
        ]
    if not candidates:
        raise ValueError("The model passes its token ids to no embedding layer; name a layer with attribute_after.")
    return {point: shift for index, shift in candidates if (point := probe.find_attribution_point(index))}


def _find_position_points(probe: Probe, text: EncodedText, padding_ids: Sequence[int]) -> list[AttributionPoint]:
    """Return the embedding calls whose indices depend on a token of `text` only through whether it is padding."""
    is_replaced = np.arange(len(text.tokens)) == text.is_fixed.argmin()
    call_count = len(probe.single_row.layer_outputs)

    def record_indices(token_id: int) -> list[Any]:
        inputs = probe.row | {INPUT_IDS: np.where(is_replaced, token_id, text.inputs[INPUT_IDS])[None]}
        return [call.indices for call in probe.network.record_layer_outputs(inputs, call_count)]

    trials = map(record_indices, [*select_ordinary_ids(padding_ids), *padding_ids])
    points = [
        probe.find_attribution_point(index)
        for index, (first, second, *padded) in enumerate(zip(*trials, strict=True))
        if np.array_equal(first, second) and not all(np.array_equal(first, indices) for indices in padded)
    ]
    return [point for point in points if point]


def _matches_ids(layer_output: LayerOutput, ids: Array, is_moving: Array, shift: int) -> bool:
    """Return whether the call's indices, from position `shift` on, are `ids` up to the last moving token or beyond."""
    indices = np.ravel(np.asarray(layer_output.indices))[shift : shift + len(ids)]
    count = len(indices)
    return bool(is_moving[:count].any()) and not is_moving[count:].any() and np.array_equal(indices, ids[:count])
