"""The interface that a compiling framework implements, and the records that it exchanges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from unifiedig._ir import Array, Function, Options
from unifiedig._ir.device import Device
from unifiedig._ir.outputs import OutputKind
from unifiedig._networks.contract import FinalActivation, Inputs, Key
from unifiedig._networks.obstacles import Obstacle
from unifiedig._networks.output_selection import SelectedOutput

#: Layer outputs by call index.
type LayerOutputs = dict[int, Any]


class LayerOutputRecorder:
    """Records the layer outputs of one forward pass, and substitutes `replacements` for them.

    ``convert(replacement, original)`` gives a replacement the shape and dtype of the original.
    """

    def __init__(self, replacements: LayerOutputs, convert: Callable[[Any, Any], Any]) -> None:
        self._replacements = replacements
        self._convert = convert
        #: The values of each call, and the ids that it looked up or None.
        self.recorded: list[tuple[Any, Any]] = []

    def __call__(self, values: Any, indices: Any = None) -> Any:
        replacement = self._replacements.get(len(self.recorded))
        self.recorded.append((values, indices))
        return values if replacement is None else self._convert(replacement, values)


@dataclass(frozen=True)
class ModelSnapshot:
    """The current state of a model. Fields without a comment are as in `Network`."""

    #: ``call(state, inputs, recorder)`` gives the output to explain, on the framework's tensors.
    call: Callable[[Any, Inputs, LayerOutputRecorder], SelectedOutput]
    #: Given sample inputs, values that differ once code compiled from an earlier `ModelSnapshot` is out of date.
    compute_fingerprint: Callable[["ModelSnapshot", Inputs], Sequence[Any]]
    #: The weights, if the compiled code takes them as an argument.
    state: Any = ()
    weight_count: int = 0
    #: Name of the dtype of floating-point inputs; None keeps the user's.
    dtype: str | None = None
    labels: tuple[Any, ...] | None = None
    input_names: tuple[str, ...] = ()
    has_embedding: bool = False
    declared_kind: OutputKind | None = None
    #: Whether a final softmax or sigmoid is removed.
    drops_final_activation: bool = True
    computes_masks: bool = False
    #: Builds the dense equivalent from the column count and whether to remove a final softmax or sigmoid.
    extract_dense_function: Callable[[int, bool], Function | None] | None = None


class GradientSource(NamedTuple):
    """An input, or a replaced layer output, with respect to which a pass is differentiated."""

    is_layer_output: bool
    #: The key of the input, or the call index of the layer output.
    key: Key


class TracedPass(NamedTuple):
    """Properties of one traced forward pass."""

    final_activation: FinalActivation
    layer_output_shapes: list[tuple[int, ...]]
    eps: float
    has_kinks: bool
    #: The sources that a gradient reaches.
    reached: frozenset[GradientSource]
    #: The number of elements that the forward pass allocates.
    element_count: int
    is_logits: bool
    obstacles: frozenset[Obstacle]


class Compiler:
    """A framework's compiler. Compiled functions take the state, then arguments shaped like the examples."""

    def create_device(
        self, snapshot: ModelSnapshot, outputs: Any, dtype: DTypeLike, compute_padded_size: Callable[[int], int]
    ) -> Device:
        """Return the device that holds `outputs`. NumPy is used for the first CPU, whose memory it shares."""
        raise NotImplementedError

    def trace_graph(self, snapshot: ModelSnapshot, inputs: Inputs, replacements: LayerOutputs) -> TracedPass:
        raise NotImplementedError

    def compile_forward(
        self, snapshot: ModelSnapshot, inputs: Inputs, replacements: LayerOutputs
    ) -> Callable[..., Any]:
        """Compile a function of (state, inputs, replacements) with three results.

        They are the outputs to explain; the outputs as returned, with any final activation; and the values and indices
        of each layer output, unless some are replaced.
        """
        raise NotImplementedError

    def compile_backward(
        self,
        snapshot: ModelSnapshot,
        inputs: Inputs,
        replacements: LayerOutputs,
        seeds: Array,
        moving_keys: tuple[Key, ...],
    ) -> Callable[..., Any]:
        """Compile a function of (state, inputs, replacements, seeds) that returns the outputs and gradients.

        `seeds` has shape (m, rows, outputs), and the gradients are those of a `Backward`.
        """
        raise NotImplementedError


def reject_attribute_after(wrapper: Any, options: Options) -> None:
    if options.attribute_after is not None:
        raise ValueError(
            f"attribute_after={options.attribute_after!r} names a layer, but a {type(wrapper).__name__} is a function "
            "without named layers. Wrap the part of the model behind that layer, and pass the layer's outputs as X."
        )
