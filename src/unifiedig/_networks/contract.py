"""The interface that a deep learning framework implements. All other network logic is shared."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import numpy as np

from unifiedig._ir.arrays import Array
from unifiedig._ir.device import Device
from unifiedig._ir.function import Function
from unifiedig._ir.options import Options
from unifiedig._ir.outputs import OutputKind
from unifiedig._networks.obstacles import Obstacle

NO_OFFSET = "A network has no offset of its own. Make it an input, and pass None as that input's background."
#: The key of the images in a dict of inputs, as transformers names it.
IMAGE_KEY = "pixel_values"
#: The key of the log gates (n, patches) of a vision transformer. The model never sees that input.
PATCH_GATES_KEY = "patch log gates"


class RowCopyKey(NamedTuple):
    """The key of a copy of an input that stays at the row's value while the input itself moves."""

    key: "Key"


class OutputSelection(Enum):
    """The key of the flat positions (n, k) of the outputs that a pass keeps. The model never sees that input."""

    ENTRIES = auto()


#: None for a model's only input, a position for a tuple of inputs, a name for a dict.
type Key = int | str | RowCopyKey | OutputSelection | None
#: Arrays that share a leading sample axis.
type Inputs = dict[Key, Any]
#: A model's final activation. A softmax or sigmoid is removed; one hidden inside compiled code cannot be.
type FinalActivation = Literal["softmax", "sigmoid", "hidden sigmoid"] | None


class InvalidNetworkError(ValueError):
    """The model is invalid for any input. The message names the fix."""


class NoGradientError(ValueError):
    """The output depends on an input that no gradient can be attributed to. A black box can still explain it."""


class UnsortedBatchError(Exception):
    """The model packs sequences, and takes these samples only in the given order."""

    def __init__(self, order: Array) -> None:
        super().__init__("it packs sequences in orders that conflict; pack them with enforce_sorted=False.")
        self.order = order


def restore_structure(inputs: Inputs) -> Any:
    """Return `inputs` in the user's structure: one array, a tuple or a dict."""
    if None in inputs:
        return inputs[None]
    return tuple(inputs.values()) if 0 in inputs else dict(inputs)


def split_output_selection(inputs: Inputs) -> tuple[Inputs, Any]:
    """Return the model's inputs, and the indices of the selected outputs or None."""
    model_inputs = dict(inputs)
    entries = model_inputs.pop(OutputSelection.ENTRIES, None)
    return model_inputs, entries


def is_regression(options: Options, declared: OutputKind | None) -> bool:
    """Return whether the outputs are explained as returned, including any final softmax or sigmoid."""
    requested = options.resolved_output_kind
    return requested == "regression" or (requested == "auto" and declared == "regression")


class LayerOutput(NamedTuple):
    """One call of a layer whose output can be replaced. The sample axis may be any axis, or absent."""

    values: Array
    #: The ids that an embedding looked up, shaped like `values` without its last axis.
    indices: Array | None = None


class Observation(NamedTuple):
    #: (n, ...) in the model's dtype or a wider one.
    outputs: Array
    #: In call order: those of the layer that `attribute_after` names, or else those of every embedding layer.
    layer_outputs: Sequence[LayerOutput] = ()
    #: Not detected if `is_regression`.
    final_activation: FinalActivation = None
    #: The model's type, or the name ``logits`` of its output, declares a vector of outputs to be class scores.
    is_classifier: bool = False


class FeatureGrid(NamedTuple):
    """The spatial layout of one image's feature map or patches."""

    height: int
    width: int
    is_channels_first: bool
    #: The number of tokens, such as a class token, that precede the cells.
    prefix_count: int = 0
    #: The height and width in pixels, from the top left corner, that the cells cover; None for the whole image.
    extent: tuple[int, int] | None = None
    #: The name of the layer that returns the feature map; None if the cells are gated patches.
    layer: str | None = None

    @property
    def cell_count(self) -> int:
        return self.height * self.width


@dataclass(frozen=True)
class NetworkTraits:
    """Properties of a network, measured in one trial pass."""

    #: Machine epsilon of the coarsest arithmetic in the model.
    eps: float
    #: The gradient is discontinuous (ReLU, max pooling, clipping).
    kinked: bool
    #: Moving inputs that no gradient reaches in this pass.
    unused_inputs: frozenset[Key]
    device: Device
    #: The batch size with the highest throughput.
    batch_size: int


#: From seeds (n, m, outputs), one gradient (m, *shape) for each moving input and then each replaced layer output.
type Backward = Callable[[Array], Sequence[Any]]


class Network:
    """A model in evaluation mode, for the length of one call. No method may change the model or its arguments."""

    #: Real inputs are cast to this NumPy dtype (float32 for half precision); None keeps the user's.
    dtype: type[np.floating] | None = None
    #: Class labels or output names.
    labels: tuple[Any, ...] | None = None
    #: The output kind that the model's loss or configuration declares.
    declared_kind: OutputKind | None = None
    #: `declared_kind` is ``"regression"`` only because ``TorchModel(output=...)`` selects the tensor.
    selects_output: bool = False
    #: The names of the positional inputs, if known.
    input_names: tuple[str, ...] = ()
    #: How many inputs the model needs, if known. A list is then read as a tuple of inputs.
    n_inputs: int = 1
    #: The model holds an embedding layer, so integer inputs may be ids.
    has_embedding: bool = False
    #: The model computes masks from its inputs. It takes them from the `RowCopyKey` copies, where there are any.
    computes_masks: bool = False

    def observe(self, inputs: Inputs) -> Observation:
        """Run the model on NumPy `inputs`. This and all other passes may raise `UnsortedBatchError`."""
        raise NotImplementedError

    def predict(self, inputs: Inputs) -> Array:
        """Return the outputs of the user's plain call, or scores that are verified to reproduce them."""
        raise NotImplementedError

    def record_sample(self, inputs: Inputs) -> None:
        """Keep representative `inputs`, on which a back end that caches compiled code can detect a changed model."""

    def record_layer_outputs(self, inputs: Inputs, count: int) -> Sequence[LayerOutput]:
        """Return at least the first `count` layer outputs of `observe`. A backend may stop the pass there."""
        return self.observe(inputs).layer_outputs

    def pullback(self, inputs: Inputs, moving: Sequence[Key], replacements: dict[int, Any]) -> tuple[Array, Backward]:
        """Return the outputs, as `observe` computes them, and their vector-Jacobian product.

        Parameters
        ----------
        inputs : dict
            Arrays with a leading sample axis.
        moving : sequence of keys
            The inputs to differentiate. These inputs, `replacements` and the gradients are arrays on
            `NetworkTraits.device`.
        replacements : dict
            Replacement layer outputs by call index. They are differentiated too.
        """
        raise NotImplementedError

    def evaluate(self, inputs: Inputs, replacements: dict[int, Any]) -> Array:
        """Return the outputs of `pullback` without gradients, from NumPy arrays."""
        raise NotImplementedError

    def measure_traits(self, inputs: Inputs, moving: Sequence[Key], replacements: dict[int, Any]) -> NetworkTraits:
        """Measure the network in one trial pass. The arguments are those of `pullback`, as NumPy arrays."""
        raise NotImplementedError

    def find_obstacles(
        self, inputs: Inputs, moving: Sequence[Key], replacements: dict[int, Any]
    ) -> Collection[Obstacle]:
        """Return the operations that block gradients. It takes the arguments of `measure_traits`."""
        raise NotImplementedError

    def require_heat_map_support(self) -> None:
        """Raise unless `prepare_heat_map` may succeed."""
        raise NotImplementedError

    def prepare_heat_map(self, row: Inputs, image_key: Key) -> FeatureGrid:
        """Select what a heat map is attributed to, from one `row` whose input `image_key` is an image.

        Afterwards the network replaces the output of `FeatureGrid.layer`. If that is None, it takes the further input
        `PATCH_GATES_KEY`, and a single input under `IMAGE_KEY`.
        """
        raise NotImplementedError

    def extract_dense_function(self, row: Inputs) -> Function | None:
        """Return the model as affine maps and activations with its current weights, or None unless that is certain.

        `row` is one sample of the only input. The result must reproduce `observe` on that input, flattened.
        """
        return None
