"""Base class of the heads whose target is part of a text: a continuation, a word, an answer or a word's label.

Each distinct target gets two networks that return its score alone. One is integrated and may skip work. The other is
the model's plain call, against which both endpoints are verified.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

from unifiedig._adapters.torch.model_call import MODEL_LOCK, prepare_model
from unifiedig._adapters.torch.network import TorchNetwork
from unifiedig._adapters.transformers.architecture import find_pretrained_model
from unifiedig._adapters.transformers.tokenization import Tokenizer
from unifiedig._ir import Array, CallArguments, Options
from unifiedig._ir.labels import is_shared_target
from unifiedig._ir.outputs import ResolvedOutputs
from unifiedig._ir.request import PER_TOKEN_ERROR
from unifiedig._networks.contract import Inputs
from unifiedig._networks.text import EncodedText, TextInput, TextTask, read_texts
from unifiedig._networks.text_spans import select_spans
from unifiedig._networks.tokens import INPUT_IDS
from unifiedig._wrappers import TorchModel

Tensors = dict[str, Any]
#: From a module and its inputs to one tensor of scores, shape (n, len(names)), for each target.
ScoreFunction = Callable[[nn.Module, Tensors], list[torch.Tensor]]

_HALF_DTYPES = torch.bfloat16, torch.float16
#: Larger models are not copied to float32.
_MAX_COPIED_WEIGHTS = 2_000_000_000


class Row(NamedTuple):
    #: The row's position in X.
    position: int
    #: The user input: a string, a pair or a chat.
    text: Any
    encoded: EncodedText


class Target(NamedTuple):
    """One row's `target` or `versus`."""

    #: One for each of its scores.
    names: tuple[str, ...]
    #: The token ids or the label that are scored.
    ids: tuple[int, ...] = ()
    #: The positions in the text at which they are scored; empty for a continuation.
    positions: tuple[int, ...] = ()


class TargetBatch(NamedTuple):
    """The fields of one `Target` for each sample, shape (n, k). Rows are padded on the right with -1."""

    ids: torch.Tensor
    positions: torch.Tensor


#: From a module, its inputs and the batches of `target` and any `versus` to the result of a `ScoreFunction`.
type BatchScoreFunction = Callable[[nn.Module, Tensors, list[TargetBatch]], list[torch.Tensor]]


def repeat_target(target: Target, inputs: Tensors) -> TargetBatch:
    """Return `target` for each sample of `inputs`."""
    ids = inputs[INPUT_IDS]
    return TargetBatch(*(ids.new_tensor(part).repeat(len(ids), 1) for part in (target.ids, target.positions)))


def _list_target_keys(target_index: int) -> list[str]:
    """Return the keys in `TextTask.target_inputs` of the fields of one `TargetBatch`."""
    return [f"target {target_index} {field}" for field in TargetBatch._fields]


def _pop_target_batch(inputs: Tensors, target_index: int) -> TargetBatch:
    """Remove one `TargetBatch` from `inputs`, and return it without the columns that hold only padding."""
    fields = map(inputs.pop, _list_target_keys(target_index))
    return TargetBatch(*(field[:, (field >= 0).any(0)] for field in fields))


def create_network(model: TorchModel, function: Callable[..., torch.Tensor], options: Options) -> TorchNetwork:
    """Return the network ``function(module, **inputs)``. Bound as a method, it keeps the module's layer names."""
    return TorchNetwork(replace(model, fn=MethodType(function, model.fn)), options)


def promote_to_float32(scores: torch.Tensor) -> torch.Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def copy_to_float32(module: Any) -> Any:
    """Return a float32 copy of a half-precision model on the CPU, where that is many times faster; else `module`."""
    weights = list(module.parameters())
    is_small = sum(weight.numel() for weight in weights) <= _MAX_COPIED_WEIGHTS
    # peft keeps the weights of its adapters in float32.
    is_half = any(weight.dtype in _HALF_DTYPES for weight in weights)
    is_plain = all(weight.is_cpu and weight.dtype in (*_HALF_DTYPES, torch.float32) for weight in weights)
    if not (is_small and is_half and is_plain):
        return module
    with torch.inference_mode(False):
        copies = {id(weight): nn.Parameter(weight.detach().float(), requires_grad=False) for weight in weights}
        copies |= {id(buffer): buffer.float() for buffer in module.buffers() if buffer.dtype in _HALF_DTYPES}
        return deepcopy(module, copies)


class Head(ABC):
    """Resolves the targets of one call, and creates their tasks."""

    #: What is explained unless `output_scale` says otherwise.
    scale = "log_probability"
    #: A target has a score for each of its tokens.
    supports_per_token = False
    #: One target means the same in every row.
    can_share_target = True

    def __init__(self, model: TorchModel, tokenizer: Tokenizer, options: Options) -> None:
        if options.loss == "squared_error":
            raise ValueError("loss='squared_error' does not apply to a model that chooses words; use loss='log_loss'.")
        with MODEL_LOCK:  # A pass on another thread would leave its hooks in a copy.
            model = prepare_model(model)
            self.model = replace(model, fn=copy_to_float32(model.fn), output_names=None)
        self.pretrained = find_pretrained_model(self.model.fn)
        self.config = self.pretrained.config
        #: Extra output positions precede the text's, as with prompt tuning. Those of a bare model are trailing padding.
        self.is_right_aligned = self.model.fn is not self.pretrained
        self.tokenizer = tokenizer
        self.options = replace(options, output_kind="regression")
        self.needs_probabilities = options.needs_probabilities
        self._shared_networks: dict[BatchScoreFunction, Callable[[], TorchNetwork]] = {}

    def read_rows(self, X: Any) -> tuple[list[Row], pd.Index | None]:
        """Return the tokenized rows of X, and the index of a frame."""
        texts, index = read_texts(X, "a string or a list of strings")
        return [Row(row, text, self.tokenizer.encode_row(row, text)) for row, (text,) in enumerate(texts)], index

    @abstractmethod
    def resolve_target(self, row: Row, value: Any, argument: str) -> Target:
        """Resolve the `value` of the parameter named `argument`. None stands for the model's prediction."""

    @abstractmethod
    def compute_scores(self, module: nn.Module, inputs: Tensors, targets: list[TargetBatch]) -> list[torch.Tensor]:
        """Return shape (n, names) for each target: log-probabilities if `needs_probabilities`, else on `scale`."""

    @abstractmethod
    def compute_reference_scores(self, module: nn.Module, inputs: Tensors, target: Target) -> torch.Tensor:
        """Return the same for one target from the model's plain call, sharing no indexing or normalization."""

    def create_task(self, row: Row, targets: list[Target], per_token: bool) -> TextTask:
        """Return the task of all rows that have these `targets`, and the length and fixed prefix of `row`."""

        def compute_reference(module: nn.Module, inputs: Tensors) -> list[torch.Tensor]:
            return [self.compute_reference_scores(module, inputs, target) for target in targets]

        def compute_fixed_targets(module: nn.Module, inputs: Tensors) -> list[torch.Tensor]:
            return compute_scores(module, inputs, [repeat_target(target, inputs) for target in targets])

        def compute_input_targets(module: nn.Module, inputs: Tensors) -> list[torch.Tensor]:
            batches = [_pop_target_batch(inputs, index) for index in range(len(targets))]
            return compute_scores(module, inputs, batches)

        compute_scores = self.select_score_function(row, targets)
        open_shared_network = partial(self.create_score_network, compute_input_targets, per_token)
        target_inputs: Inputs = {
            key: np.array(part, int)
            for index, target in enumerate(targets)
            for key, part in zip(_list_target_keys(index), (target.ids, target.positions), strict=True)
        }
        return TextTask(
            partial(self.create_score_network, compute_fixed_targets, per_token),
            partial(self.create_score_network, compute_reference, per_token),
            open_shared_network=self._shared_networks.setdefault(compute_scores, open_shared_network),
            target_inputs=target_inputs,
            scored_positions=tuple(position for target in targets for position in target.positions),
        )

    def select_score_function(self, row: Row, targets: list[Target]) -> BatchScoreFunction:
        """Return `compute_scores`, or a faster equivalent for `row`. Rows with equal functions can share passes."""
        return self.compute_scores

    def create_score_network(self, compute_scores: ScoreFunction, per_token: bool) -> TorchNetwork:
        """Return the network that combines the targets' scores into the explained output."""

        def compute_output(module: nn.Module, **inputs: Any) -> torch.Tensor:
            scores = compute_scores(module, inputs)
            if not per_token:
                scores = [score.sum(1, keepdim=True) for score in scores]
            if self.options.output_scale == "probability":
                scores = [score.exp() for score in scores]
            output = scores[0] - scores[1] if len(scores) > 1 else scores[0]
            return -output if self.options.loss else output

        return create_network(self.model, compute_output, self.options)

    def evaluate_row(self, function: Callable[..., torch.Tensor], inputs: Inputs) -> Array:
        """Return ``function(module, **inputs)`` for one row, without the sample axis."""
        network = create_network(self.model, function, self.options)
        return network.evaluate({key: np.asarray(part)[None] for key, part in inputs.items()}, {})[0]

    def get_output_positions(self, inputs: Inputs | Tensors, positions: Any) -> Any:
        """Return the indices along the model's output of `positions` in the text, an array or a tensor."""
        return positions - (inputs[INPUT_IDS].shape[-1] if self.is_right_aligned else 0)

    def select_text_logits(self, logits: torch.Tensor, inputs: Tensors) -> torch.Tensor:
        """Return the part of `logits` (n, positions, ...) that belongs to the text. For reference scores only."""
        token_count = inputs[INPUT_IDS].shape[1]
        return logits[:, -token_count:] if self.is_right_aligned else logits[:, :token_count]

    def read(self, X: Any, arguments: CallArguments) -> TextInput:
        per_token = arguments.per_token
        if per_token and not self.supports_per_token:
            raise ValueError(PER_TOKEN_ERROR)
        if per_token and arguments.versus is not None:
            raise ValueError("per_token cannot pair the tokens of two continuations; omit per_token or versus.")
        rows, index = self.read_rows(X)
        texts = select_spans([self.tokenizer.fix_special_tokens(row.encoded) for row in rows], arguments.spans)
        rows = [row._replace(encoded=text) for row, text in zip(rows, texts, strict=True)]
        values = {"y" if self.options.loss else "target": arguments.target}
        values |= {} if arguments.versus is None else {"versus": arguments.versus}
        resolved = [self._resolve_targets(rows, value, argument) for argument, value in values.items()]

        distinct_tasks: dict[Any, TextTask] = {}
        tasks = []
        names = []
        for row, *targets in zip(rows, *resolved, strict=True):
            ids = row.encoded.inputs[INPUT_IDS]
            prefix = ids[: row.encoded.is_fixed.argmin()]
            key = len(ids), prefix.tobytes(), *((target.ids, target.positions) for target in targets)
            if key not in distinct_tasks:
                distinct_tasks[key] = self.create_task(row, targets, per_token)
            tasks.append(distinct_tasks[key])
            joined_name = " - ".join("".join(target.names) for target in targets)
            names.append(list(targets[0].names) if per_token else [joined_name])

        is_shared = self.can_share_target and all(
            is_shared_target(value) and not is_predicted(value) for value in values.values()
        )
        is_shared &= all(row_names == names[0] for row_names in names)
        outputs = ResolvedOutputs(self._get_scale_name(arguments), names, is_shared, per_token)
        return TextInput([row.encoded for row in rows], tasks, index, outputs)

    def _resolve_targets(self, rows: list[Row], value: Any, argument: str) -> list[Target]:
        if is_shared_target(value):
            return [self.resolve_target(row, None if is_predicted(value) else value, argument) for row in rows]
        if len(value) != len(rows):
            raise ValueError(f"{argument} has {len(value)} entries but X has {len(rows)} rows; pass one entry per row.")
        if missing := [row.position for row, entry in zip(rows, value, strict=True) if entry is None]:
            raise ValueError(f"{argument} is None for row {missing[0]} of X; pass a value for every row.")
        return [self.resolve_target(row, entry, argument) for row, entry in zip(rows, value, strict=True)]

    def _get_scale_name(self, arguments: CallArguments) -> str:
        if self.needs_probabilities:
            return "loss" if self.options.loss else self.options.output_scale
        return "margin" if self.scale == "centered_score" and arguments.versus is not None else self.scale


def is_predicted(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value == "predicted")
