"""Chats with images. The language model's attention is gated, for the tokens of the texts and of the images alike."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

from unifiedig._adapters.torch.model_call import freeze_weights
from unifiedig._adapters.transformers.architecture import find_pretrained_model
from unifiedig._adapters.transformers.attention_gates import gate_attention
from unifiedig._adapters.transformers.audio import evaluate_model
from unifiedig._adapters.transformers.chat_tokens import Chat, locate_texts, preprocess_chat, read_chats
from unifiedig._adapters.transformers.head import Tensors, create_network, promote_to_float32
from unifiedig._adapters.transformers.text_targets import TargetText, TextTargets, encode_target
from unifiedig._adapters.transformers.vocabulary import compute_log_probabilities, compute_logits
from unifiedig._ir import (
    AdapterContext,
    Array,
    AssembledResult,
    Batch,
    CallArguments,
    Options,
    Outputs,
    Paths,
    ResultChunk,
)
from unifiedig._networks.contract import NO_OFFSET, Inputs, InvalidNetworkError
from unifiedig._networks.function import AttributionPoint, NetworkFunction
from unifiedig._networks.gated_text import ATTENTION_MASK
from unifiedig._networks.gates import LOG_GATES, GateFunction, pad_outputs, to_log_gates
from unifiedig._networks.text_spans import collect_text_fields, select_spans
from unifiedig._networks.token_endpoints import require_equal_rows
from unifiedig._networks.tokens import INPUT_IDS
from unifiedig._wrappers import TorchModel

_BACKGROUND_OPTIONS = "paired", "n_baselines", "standard_error", "attribute_after", "categorical_features"
#: Replacing masked tokens and images may change the logits by this many multiples of `eps`.
_LEAK_EPS = 16
_MODEL_HINT = "Pass pipeline.model, with the tensors that it takes as X and a background."


def translate_pipeline(pipeline: Any, context: AdapterContext) -> "ImageChatModel":
    model = find_pretrained_model(pipeline.model)
    if model.config.is_encoder_decoder or getattr(model.config, "image_token_id", None) is None:
        raise TypeError(f"A {type(model).__name__} does not read images as tokens of its prompt. {_MODEL_HINT}")
    return ImageChatModel(pipeline, context.options)


@dataclass(frozen=True)
class ImageChatModel:
    """It has no background, so it is its own bound model."""

    pipeline: Any
    options: Options
    outputs = None
    background = None
    #: As with texts, each entry of a Series is a row.
    takes_documents = True
    #: `spans` applies.
    has_tokens = True

    def bind(self, background: Any, weights: Any, options: Options) -> "ImageChatModel":
        is_set = {"background": background is not None, "baseline_weights": weights is not None}
        is_set |= {name: bool(getattr(options, name)) for name in _BACKGROUND_OPTIONS}
        if name := next(filter(is_set.get, is_set), None):
            raise ValueError(f"A chat with images is compared with the absence of its tokens; omit {name}.")
        return replace(self, options=options)

    def create_request(self, X: Any, arguments: CallArguments) -> "ImageChatRequest":
        if arguments.offset is not None:
            raise ValueError(NO_OFFSET)
        return ImageChatRequest(self.pipeline, X, arguments, self.options)


class _Prompt:
    """The model's inputs for one chat."""

    def __init__(self, pipeline: Any, chat: Chat) -> None:
        self._pipeline = pipeline
        self._model = find_pretrained_model(pipeline.model)
        self.inputs = preprocess_chat(pipeline, chat)
        self._image_features: list[Any] = []

    def append_ids(self, ids: list[int]) -> Tensors:
        """Return the inputs with the text tokens `ids` after the prompt."""
        prompt_ids = self.inputs[INPUT_IDS]
        extended = {
            name: pad(part, (0, len(ids)), value=int(name == ATTENTION_MASK))
            for name, part in self.inputs.items()
            if torch.is_tensor(part) and part.shape == prompt_ids.shape
        }
        extended[INPUT_IDS] = torch.hstack([prompt_ids, prompt_ids.new_tensor([ids])])
        return self.inputs | extended | {"use_cache": False}

    def predict_token(self) -> int:
        with evaluate_model(self._pipeline.model):
            return int(compute_logits(self._pipeline.model, self.append_ids([]), [-1]).argmax())

    def compute_reference_scores(self, ids: list[int]) -> torch.Tensor:
        """Return the log-probability of each of `ids`, (1, len(ids)), from the model's plain call."""
        inputs = self.append_ids(ids)
        with evaluate_model(self._pipeline.model):
            logits = promote_to_float32(self._pipeline.model(**inputs).logits[0, -len(ids) - 1 : -1])
        return -cross_entropy(logits, inputs[INPUT_IDS][0, -len(ids) :], reduction="none")[None]

    def compute_gated_scores(self, module: nn.Module, ids: list[int], log_gates: torch.Tensor) -> torch.Tensor:
        """Return the same with the prompt's tokens gated by `log_gates`, (1, tokens)."""
        with (
            freeze_weights(module.modules()),
            self._cache_image_features(),
            gate_attention(self._model.get_decoder(), log_gates),
        ):
            return compute_log_probabilities(module, self.append_ids(ids[:-1]), range(-len(ids), 0), ids)

    @contextmanager
    def _cache_image_features(self) -> Iterator[None]:
        """Run the vision encoder in the first pass only, since no gate affects it."""
        backbone = self._model.base_model
        if not hasattr(backbone, "get_image_features") or "get_image_features" in vars(backbone):
            yield
            return
        compute_features = backbone.get_image_features

        def get_image_features(*args: Any, **kwargs: Any) -> Any:
            if not self._image_features:
                self._image_features.append(compute_features(*args, **kwargs))
            return self._image_features[0]

        vars(backbone)["get_image_features"] = get_image_features
        try:
            yield
        finally:
            del vars(backbone)["get_image_features"]

    def require_absence(self, is_text: Array, is_image: Array) -> None:
        """Raise if the tokens in the two masks, or the pixels, reach the output although their gates are closed."""
        inputs = self.append_ids([])
        ids = inputs[INPUT_IDS]
        is_absent = is_text | is_image
        is_absent[-1] = False
        is_replaced = torch.tensor(is_absent & is_text, device=ids.device)
        other_id = self._pipeline.processor.tokenizer("x", add_special_tokens=False).input_ids[-1]
        replaced = {name: 1 - part for name, part in inputs.items() if name == "pixel_values"}
        replaced[INPUT_IDS] = ids.masked_fill(is_replaced, other_id)

        log_gates = torch.tensor(to_log_gates(1.0 - is_absent)[None], device=ids.device)
        with evaluate_model(self._pipeline.model), gate_attention(self._model.get_decoder(), log_gates):
            expected, actual = (
                compute_logits(self._pipeline.model, part, [-1]) for part in (inputs, inputs | replaced)
            )
        leak = (actual - expected).abs().max()
        if leak > _LEAK_EPS * torch.finfo(self._model.dtype).eps * expected.abs().max():
            raise InvalidNetworkError(
                "Tokens are masked in attention, but the model also passes texts or images on by other means: "
                f"replacing masked ones changes its logits by {leak:.3g}. Recurrent, convolutional and "
                f"cross-attention layers do so. {_MODEL_HINT}"
            )


class ImageChatRequest:
    """Each chat is one batch, and each pass has one point, since processors batch images in different ways."""

    #: The features of a row are its tokens, of which only some move.
    has_tokens = True

    def __init__(self, pipeline: Any, X: Any, arguments: CallArguments, options: Options) -> None:
        self._pipeline = pipeline
        self._options = replace(options, output_kind="regression", gradient_batch_size=1)
        self._chats = read_chats(X)
        self._index = X.index if isinstance(X, pd.Series) else None
        self.n_rows = len(self._chats)
        model = find_pretrained_model(pipeline.model)
        self._image_token_id = model.config.image_token_id
        self._moves_images = arguments.spans is None
        texts = [
            locate_texts(pipeline, row, chat, self._get_prompt(row).inputs[INPUT_IDS][0].tolist())
            for row, chat in enumerate(self._chats)
        ]
        self._texts = select_spans(texts, arguments.spans)
        self.n_values = sum(len(text.tokens) for text in texts)

        tokenizer = pipeline.processor.tokenizer

        def predict_target(row: int) -> TargetText:
            token_id = self._get_prompt(row).predict_token()
            token = tokenizer.decode([token_id])
            return TargetText(token, [token_id], [token])

        self._targets = TextTargets(partial(encode_target, tokenizer), arguments, options, self.n_rows, predict_target)
        eps = torch.finfo(model.dtype).eps
        self.outputs = Outputs("regression", self._targets.output_count, eps=eps, resolved=self._targets.outputs)

    @cached_property
    def _first_prompt(self) -> _Prompt:
        return _Prompt(self._pipeline, self._chats[0])

    def _get_prompt(self, row: int) -> _Prompt:
        """Only the first row's pixels are kept, so that memory does not grow with the rows."""
        return _Prompt(self._pipeline, self._chats[row]) if row else self._first_prompt

    def iter_batches(self) -> Iterator[Batch]:
        is_verified = False
        for row, text in enumerate(self._texts):
            prompt = self._get_prompt(row)
            is_image = text.inputs[INPUT_IDS] == self._image_token_id
            if not is_verified:
                prompt.require_absence(~text.is_fixed, is_image)
                is_verified = bool(is_image.any())
            yield self._create_batch(row, prompt, ~text.is_fixed | (is_image & self._moves_images))

    def _create_batch(self, row: int, prompt: _Prompt, is_moving: Array) -> Batch:
        """Raises unless the gated model, with all gates at 1, reproduces its plain call."""
        targets = self._targets
        id_lists = [target.ids for target in targets.rows[row]]

        def compute_output(module: nn.Module, log_gates: torch.Tensor) -> torch.Tensor:
            return targets.combine_scores([prompt.compute_gated_scores(module, ids, log_gates) for ids in id_lists])

        network = create_network(TorchModel(self._pipeline.model), compute_output, self._options)
        inputs: Inputs = {LOG_GATES: np.zeros((1, len(is_moving)), np.float32)}
        network.observe(inputs)
        traits = network.measure_traits(inputs, [LOG_GATES], {})
        expected = targets.combine_scores(list(map(prompt.compute_reference_scores, id_lists))).double().cpu().numpy()
        point = AttributionPoint(is_moving.shape, LOG_GATES)
        gated = NetworkFunction(network, [point], traits, expected.shape[1], inputs, max_batch_size=1)

        row_ids = np.array([row])
        paths = Paths(np.ones((1, len(is_moving))), 1.0 - is_moving[None], np.ones(1), row_ids)
        require_equal_rows(gated(to_log_gates(paths.rows)), expected, row_ids, gated.eps)
        outputs = gated(to_log_gates(paths.baselines)), expected
        endpoints = np.array([pad_outputs(part, targets.output_count) for part in outputs])
        function = GateFunction(gated, targets.output_count, row_ids, endpoints)
        return Batch(function, paths, endpoints[1].copy, endpoints[0][:, None], is_translated=False)

    def assemble_result(self, chunks: Iterable[ResultChunk], output_shape: tuple[int, ...]) -> AssembledResult:
        values = np.empty(self.n_rows, object)
        for (row,), (padded,), _ in chunks:
            row_values = padded[: len(self._targets.outputs.names[row])]
            values[row] = (row_values.T if output_shape else row_values[0]).copy()
        return AssembledResult(
            values,
            np.fromiter((np.array(text.tokens, object) for text in self._texts), object),
            [text.pieces for text in self._texts],
            self._index,
            image_token=self._pipeline.processor.tokenizer.convert_ids_to_tokens(self._image_token_id),
            **collect_text_fields(self._texts),
        )
