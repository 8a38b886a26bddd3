"""Runs a model's public methods with `preprocess` replaced, to record its inputs or to supply other token ids."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, NamedTuple

import torch

from unifiedig._adapters.torch.model_call import MODEL_LOCK, evaluation_mode

Features = dict[str, Any]
#: From a model and a list of rows, each a tuple of one or two strings, to a tensor with an entry for each row.
PublicCall = Callable[[Any, list[tuple[str, ...]]], torch.Tensor]


class ModelInput(NamedTuple):
    """What a public call passes to the model for one row."""

    features: Features
    prompt: str
    #: The keyword arguments of `forward`, such as a router's ``task``.
    forward_kwargs: dict[str, Any]


class _StopAfterPreprocessing(Exception):
    pass


def predict_scores(model: Any, rows: list[tuple[str, ...]]) -> torch.Tensor:
    return model.predict(rows, batch_size=len(rows), convert_to_tensor=True, show_progress_bar=False)


def encode_documents(model: Any, rows: list[tuple[str, ...]]) -> torch.Tensor:
    texts = [text for (text,) in rows]
    return model.encode_document(texts, batch_size=len(rows), convert_to_tensor=True, show_progress_bar=False)


def encode_query(model: Any, query: str) -> torch.Tensor:
    """Return the embedding, shape (dimensions,), as a tensor that autograd accepts."""
    with _open_view(model, model.preprocess) as view:
        embedding = view.encode_query(query, convert_to_tensor=True, show_progress_bar=False)
    with torch.inference_mode(False):
        return embedding.clone()


def record_model_input(model: Any, call: PublicCall, row: tuple[str, ...]) -> ModelInput:
    """Return what `call` passes to `model` for `row`, without running the model."""

    def preprocess(inputs: Any, prompt: str | None = None, **kwargs: Any) -> Features:
        raise _StopAfterPreprocessing(
            ModelInput(dict(model.preprocess(inputs, prompt=prompt, **kwargs)), prompt or "", kwargs)
        )

    try:
        with _open_view(model, preprocess) as view:
            call(view, [row])
    except _StopAfterPreprocessing as stop:
        return stop.args[0]
    raise TypeError(f"{type(model).__name__} does not call its preprocess method, so its tokens are unknown.")


def call_on_features(model: Any, call: PublicCall, features: Features, string_count: int) -> torch.Tensor:
    """Return the result of `call` for rows of `string_count` strings whose preprocessing gives `features`."""
    row_count = len(features["input_ids"])
    # The library sorts rows by decreasing length, so the length of each placeholder identifies its row.
    rows = [("x" * (row_count - index),) * string_count for index in range(row_count)]

    def preprocess(inputs: Any, **kwargs: Any) -> Features:
        indices = [row_count - len(row if isinstance(row, str) else row[0]) for row in inputs]
        return {key: part[indices] if torch.is_tensor(part) else part for key, part in features.items()}

    with _open_view(model, preprocess) as view:
        return call(view, rows)


@contextmanager
def _open_view(model: Any, preprocess: Callable[..., Features]) -> Iterator[Any]:
    """Yield a shallow copy of `model` with another `preprocess`. Restore the modes that its methods set to eval."""
    view = copy(model)
    vars(view)["preprocess"] = preprocess
    with MODEL_LOCK, evaluation_mode(model.modules()):
        yield view
