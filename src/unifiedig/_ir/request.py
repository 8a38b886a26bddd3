"""The protocols by which each kind of input (tables, tensors, text) supplies batches and assembles the result."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from unifiedig._ir.arrays import Array
from unifiedig._ir.function import Function
from unifiedig._ir.options import Options
from unifiedig._ir.outputs import Outputs
from unifiedig._ir.paths import Paths

PER_TOKEN_ERROR = "per_token needs a model that generates text; leave it out."
#: A token's location: the index of its text in a pair or its message in a chat (-1 for an added token), its
#: character range in that text, and its word index in the row.
TOKEN_SPAN_DTYPE = np.dtype([("segment", int), ("start", int), ("end", int), ("word", int)])


@dataclass(frozen=True)
class Batch:
    """Rows of X that share one function and one layout of columns."""

    function: Function
    paths: Paths
    #: The library's own raw outputs for the rows, (n, outputs). It is called once, while other threads integrate.
    predict: Callable[[], Array]
    #: The same for the baselines: (1, m, outputs), or (n, m, outputs) if they depend on a row's fixed inputs.
    baseline_outputs: Array
    #: `function` is a translation of the model rather than the model itself, so the two must be compared.
    is_translated: bool = True
    #: In a sparse result, the features that the batch's values stand for; None for all.
    feature_indices: Array | None = None
    #: Called only before a warning, with the failing row indices. A result replaces the solver's hint.
    diagnose: Callable[[Array], str | None] | None = None
    #: Maps the indices in X of rows that fail verification to a batch that explains them with another solver.
    fallback: "Callable[[Array], Batch] | None" = None


class ResultChunk(NamedTuple):
    """The values of some rows of a batch."""

    row_ids: Array
    values: Array  # (rows, outputs, features)
    feature_indices: Array | None = None


class InputInfo(NamedTuple):
    """One input of a network."""

    name: str
    #: The input was held at each row's value along the path.
    is_held: bool
    #: The names of its columns, if it came as a frame.
    columns: tuple[str, ...] | None = None


@dataclass(frozen=True)
class AssembledResult:
    """The parts of an `Explanation` whose layout depends on the kind of input."""

    values: Any
    data: Any
    names: Any
    index: Any = None  # the row labels of a frame
    #: A network's inputs, by their keys in X.
    inputs: dict[Any, InputInfo] = field(default_factory=dict)
    #: For each text, a `TOKEN_SPAN_DTYPE` for each token; None if the tokenizer provides no offsets.
    spans: Array | None = None
    #: For each text with `spans`, an object array of the strings that they point into.
    strings: Array | None = None
    #: For each text, a `TEXT_RANGE_DTYPE` for each span that the call selected; None if the call has no `spans`.
    selected_ranges: Array | None = None
    #: For heat maps, the model's input with its channel axis last: (rows, height, width, channels).
    images: Array | None = None
    #: For each audio clip, the start and end of each frame in seconds, shape (frames, 2).
    times: Array | None = None
    #: For chats with images, the token string that stands for one patch.
    image_token: str | None = None


class CallArguments(NamedTuple):
    """The arguments of a call, other than X, that can change how X is parsed, as the user passed them."""

    offset: Any = None
    #: These matter only to a request whose outputs are `ResolvedOutputs`. For a loss, `target` is `y`.
    target: Any = None
    versus: Any = None
    per_token: bool = False
    #: The parts of each text that move; None for all.
    spans: Any = None


class Request(Protocol):
    """One validated X."""

    n_rows: int
    #: Attributed features over all rows, to reject a result that cannot fit in memory; 0 if the result is sparse.
    n_values: int
    outputs: Outputs

    def iter_batches(self) -> Iterator[Batch]: ...

    def assemble_result(self, chunks: Iterable[ResultChunk], output_shape: tuple[int, ...], /) -> AssembledResult:
        """Assemble the result from the lazily computed `chunks`. `output_shape` is () for no output axis."""


@runtime_checkable
class SupportsOutputSelection(Protocol):
    """A request whose model can drop outputs where it computes them."""

    def select_outputs(self, output_indices: Array, /) -> Request | None:
        """Return a request for only the flat `output_indices` (rows, k); None if that would lose an exact solver."""


class BoundModel(Protocol):
    """An immutable model with its background."""

    #: None if the outputs are determined only at a call with X.
    outputs: Outputs | None
    #: A private copy of the background, from which an equal bound model can be built.
    background: Any

    def create_request(self, X: Any, arguments: CallArguments, /) -> Request: ...


class Bindable(Protocol):
    """What an adapter returns for a model that does not take tables."""

    def bind(self, background: Any, weights: Any, options: Options) -> BoundModel:
        """Bind the model to `background`. `weights` is the user's unnormalized input, or None."""
