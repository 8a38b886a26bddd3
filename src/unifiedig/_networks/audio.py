"""Requests to explain a network on audio clips, with one value for each frame."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unifiedig._inputs.background import normalize_weights
from unifiedig._ir import Array, AssembledResult, Batch, CallArguments, Options, Outputs, Paths, ResultChunk
from unifiedig._ir.labels import format_time_ranges
from unifiedig._ir.outputs import ResolvedOutputs
from unifiedig._networks.attribution_points import find_layer_point
from unifiedig._networks.contract import NO_OFFSET, Inputs, Network
from unifiedig._networks.function import AttributionPoint, NetworkFunction
from unifiedig._networks.probe import Probe

#: Passes over different batches sum in different orders, and must agree in this fraction of their digits.
_DIGIT_FRACTION = 0.4


class Framing(NamedTuple):
    """Where a network represents a clip as frames, which move along the path."""

    #: The number of samples from the start of one frame to the next.
    hop_length: int
    sampling_rate: int
    #: The axis of one clip's frames that is time.
    time_axis: int
    #: Exactly one is set: the input that holds the frames, or the layer that returns them.
    input_name: str | None = None
    layer_name: str | None = None


class AudioTask(NamedTuple):
    """What is computed from one clip."""

    open_network: Callable[[], Network]
    #: From a waveform to the network's outputs, by the model's public call.
    predict: Callable[[Array], Array]


@dataclass(frozen=True)
class AudioNetwork:
    """What an adapter returns for a network with its feature extractor."""

    framing: Framing
    #: From a clip in any form that the model takes to its mono waveform at `framing.sampling_rate`.
    decode_clip: Callable[[Any], Array]
    #: From a waveform to the network's inputs, without a sample axis.
    extract_inputs: Callable[[Array], Inputs]
    #: From the waveforms of X to a task for each, and the resolved outputs if the target is a transcript.
    create_tasks: Callable[[list[Array], CallArguments], tuple[list[AudioTask], ResolvedOutputs | None]]
    #: As with texts, each entry of a Series is a row.
    takes_documents = True

    def bind(self, background: Any, weights: Any, options: Options) -> "BoundAudioModel":
        return BoundAudioModel(self, background, weights, options)

    def read_waveforms(self, data: Any, argument: str) -> list[Array]:
        """Decode each clip in `data`, the parameter named `argument`."""
        waveforms = []
        for row, clip in enumerate(list_clips(data)):
            try:
                waveform = self.decode_clip(clip)
            except (TypeError, ValueError) as error:
                raise ValueError(f"Row {row} of {argument} cannot be read as one audio clip: {error}") from error
            if len(waveform) < self.framing.hop_length or not np.isfinite(waveform).all():
                raise ValueError(
                    f"Row {row} of {argument} has {len(waveform)} samples, of which {np.isfinite(waveform).sum()} are "
                    f"finite; expected at least {self.framing.hop_length}, all finite."
                )
            waveforms.append(waveform)
        if not waveforms:
            raise ValueError(f"{argument} is empty; pass at least one audio clip.")
        return waveforms


def list_clips(data: Any) -> list[Any]:
    """Return the entries of a list, tuple or Series. Anything else, such as an array or a dict, is one clip."""
    return list(data) if isinstance(data, list | tuple | pd.Series) else [data]


class BoundAudioModel:
    outputs: Outputs | None = None

    def __init__(self, model: AudioNetwork, background: Any, weights: Array | None, options: Options) -> None:
        for name in "paired", "attribute_after", "categorical_features":
            if getattr(options, name):
                raise ValueError(
                    f"{name} does not apply to an audio pipeline; omit it, or explain pipeline.model with the feature "
                    "extractor's output as X."
                )
        self.model = model
        self.options = options
        is_silence = background is None or (isinstance(background, Real) and background == 0)
        waveforms = [np.zeros(1, np.float32)] if is_silence else model.read_waveforms(background, "background")
        self.background: Any = 0 if is_silence else np.fromiter(waveforms, object)
        weights = normalize_weights(weights, len(waveforms))
        self.waveforms = [waveforms[index] for index in np.flatnonzero(weights)]
        self.weights = weights[weights > 0]

    def create_request(self, X: Any, arguments: CallArguments) -> "AudioRequest":
        if arguments.offset is not None:
            raise ValueError(NO_OFFSET)
        index = X.index if isinstance(X, pd.Series) else None
        return AudioRequest(self, self.model.read_waveforms(X, "X"), index, arguments)


class _ClipPaths(NamedTuple):
    """The paths of one clip, with the function along them."""

    function: NetworkFunction
    paths: Paths
    outputs: Outputs


class AudioRequest:
    """Clips differ in length and in their targets, so each is one batch."""

    def __init__(
        self, bound_model: BoundAudioModel, waveforms: list[Array], index: pd.Index | None, arguments: CallArguments
    ) -> None:
        self._bound_model = bound_model
        self._framing = bound_model.model.framing
        self._waveforms = waveforms
        self._index = index
        self._tasks, resolved = bound_model.model.create_tasks(waveforms, arguments)
        self._options = replace(bound_model.options, output_kind="regression") if resolved else bound_model.options
        #: For each row that has been read, the sample offsets at which its features start, and the last one's end.
        self._boundaries: dict[int, Array] = {}
        self._first_clip = self._create_paths(0)
        self.n_rows = len(waveforms)
        self.n_values = sum(len(waveform) // self._framing.hop_length for waveform in waveforms)
        self.outputs = self._first_clip.outputs
        if resolved:
            self.outputs = replace(self.outputs, labels=None, resolved=resolved)

    def _list_endpoints(self, row: int) -> list[Array]:
        """Return the waveform of `row`, then each baseline, repeated or cropped to the same length."""
        waveform = self._waveforms[row]
        return [waveform, *(np.resize(baseline, len(waveform)) for baseline in self._bound_model.waveforms)]

    def _create_paths(self, row: int) -> _ClipPaths:
        framing = self._framing
        extracted = [self._bound_model.model.extract_inputs(waveform) for waveform in self._list_endpoints(row)]
        inputs = {key: np.stack([entry[key] for entry in extracted]) for key in extracted[0]}
        network = self._tasks[row].open_network()
        probe = Probe(network, {key: part[[1, 0]] for key, part in inputs.items()}, self._options)
        if framing.layer_name is None:
            point = AttributionPoint(inputs[framing.input_name].shape[1:], framing.input_name)
        else:
            point = find_layer_point(probe, framing.layer_name)
        traits = probe.measure_traits([point])
        outputs = probe.infer_outputs([point], traits.eps)
        row_ids = np.array([row])
        function = NetworkFunction(
            network, [point], traits, outputs.output_count, probe.row, self._options.gradient_batch_size, None, row_ids
        )

        frames = np.indices(point.shape)[framing.time_axis].ravel()
        boundaries = _find_boundaries(len(self._waveforms[row]), point.shape[framing.time_axis], framing.hop_length)
        self._boundaries[row] = boundaries
        feature_count = len(boundaries) - 1
        points = function.compute_points(inputs)
        features = np.minimum(frames, feature_count - 1)
        paths = Paths(points[:1], points[1:], self._bound_model.weights, row_ids, features, feature_count)
        return _ClipPaths(function, paths, outputs)

    def iter_batches(self) -> Iterator[Batch]:
        for row, task in enumerate(self._tasks):
            function, paths, _ = self._create_paths(row) if row else self._first_clip
            expected = np.array([task.predict(waveform) for waveform in self._list_endpoints(row)], float)
            actual = function(np.concatenate([paths.rows, paths.baselines]), np.full(len(expected), row))
            difference = np.abs(actual - expected).max()
            if not difference <= function.eps**_DIGIT_FRACTION * max(np.abs(expected).max(), 1.0):
                raise RuntimeError(
                    f"For row {row} of X or its background, the function that Unified IG integrates differs from the "
                    f"pipeline's own call by {difference:.3g}, so the attributions would be wrong. Explain "
                    "pipeline.model with the feature extractor's output as X, and please report the model."
                )
            yield Batch(function, paths, expected[:1].copy, expected[None, 1:], is_translated=False)

    def assemble_result(self, chunks: Iterable[ResultChunk], output_shape: tuple[int, ...]) -> AssembledResult:
        resolved = self.outputs.resolved
        values = np.empty(self.n_rows, object)
        data = np.empty(self.n_rows, object)
        times = np.empty(self.n_rows, object)
        names: list[list[str]] = [[] for _ in range(self.n_rows)]
        for (row,), (row_values,), _ in chunks:
            row_values = row_values[: len(resolved.names[row])] if resolved else row_values
            values[row] = (row_values.T if output_shape else row_values[0]).copy()
            boundaries = self._boundaries[row]
            data[row] = _compute_amplitudes(self._waveforms[row], boundaries)
            times[row] = np.column_stack([boundaries[:-1], boundaries[1:]]) / self._framing.sampling_rate
            names[row] = format_time_ranges(times[row])
        return AssembledResult(values, data, names, self._index, times=times)


def _find_boundaries(sample_count: int, frame_count: int, hop_length: int) -> Array:
    """Return the sample offset at which each feature starts, followed by the end of the last.

    The frames with which an extractor pads a clip form one last feature.
    """
    clip_frame_count = min(-(-sample_count // hop_length), frame_count)
    boundaries = np.minimum(np.arange(clip_frame_count + 1) * hop_length, sample_count)
    return boundaries if clip_frame_count == frame_count else np.append(boundaries, frame_count * hop_length)


def _compute_amplitudes(waveform: Array, boundaries: Array) -> Array:
    """Return the root mean square of the samples between consecutive `boundaries`; 0 for padding."""
    parts = np.split(waveform.astype(float), boundaries[1:])[:-1]
    return np.array([np.sqrt(np.mean(part**2)) if len(part) else 0.0 for part in parts])
