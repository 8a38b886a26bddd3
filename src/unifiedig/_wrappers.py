"""Public wrappers that associate a function with its framework, or a network with its tokenizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class _FunctionWrapper:
    """Base class that validates and copies the arguments common to all function wrappers."""

    def __post_init__(self: Any) -> None:
        kwargs = self.call_kwargs
        names = self.output_names
        if not callable(self.fn):
            raise TypeError(
                f"fn must be callable, but got a {type(self.fn).__name__}. Pass the function that computes the "
                "outputs, such as model.apply."
            )
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"call_kwargs must be a dict of keyword arguments, but got {kwargs!r}.")
        object.__setattr__(self, "call_kwargs", dict(kwargs or {}))
        if names is not None:
            names = (names,) if isinstance(names, str) else tuple(names)
            if not names or len(set(map(str, names))) < len(names):
                raise ValueError(f"output_names must hold one distinct name for each output, but got {names!r}.")
            object.__setattr__(self, "output_names", names)


@dataclass(frozen=True, eq=False, repr=False)
class TorchModel(_FunctionWrapper):
    """A torch module or a differentiable torch function of a batch, with the options needed to call it.

    A module that takes only its inputs and returns one output needs no wrapper.

    Parameters
    ----------
    fn : torch.nn.Module or callable
        Called as ``fn(x, **call_kwargs)``. A tuple of inputs is passed by position and a dict by name, unless `fn`
        takes one argument. The modules that a function calls run in evaluation mode.
    call_kwargs : dict, optional
        Fixed arguments that all rows share, such as ``{"temperature": 2.0}``.
    output : callable, optional
        Maps the result of `fn` to the tensor to explain, which has one entry per row. That tensor is explained as
        returned, unless `output_kind` says otherwise.
    output_names : list of str, optional
        The names of the classes or labels, or of a regressor's outputs.
    dtype : dtype, optional
        The dtype of floating-point inputs. By default that of the weights.

    Examples
    --------
    >>> import unifiedig as uig
    >>> model = uig.TorchModel(lambda x: (x.sum(1), x.prod(1)), output=lambda out: out[1])
    >>> uig.Explainer(model, background=0)([[2.0, 3.0]]).values.round(4)
    array([[3., 3.]])
    """

    fn: Callable[..., Any]
    call_kwargs: Mapping[str, Any] | None = None
    output: Callable[[Any], Any] | None = None
    output_names: Sequence[Any] | None = None
    dtype: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output is not None and not callable(self.output):
            raise TypeError(
                f"output must be a function of what the model returns, such as lambda out: out[{self.output!r}]."
            )


@dataclass(frozen=True, eq=False, repr=False)
class JaxModel(_FunctionWrapper):
    """A differentiable JAX function, which is compiled with ``jax.jit``.

    Parameters
    ----------
    fn : callable
        Called as ``fn(params, x, **call_kwargs)``, or ``fn(x, **call_kwargs)`` without `params`. For several inputs,
        `x` is a tuple or dict like X. Flax NNX and Equinox models can be passed as they are.
    params : pytree, optional
    vectorize : bool, default False
        `fn` takes one sample instead of a batch.
    call_kwargs : dict, optional
        Fixed arguments, such as ``{"train": False}``.
    output_names : list of str, optional
        The names of the classes, or of a regressor's outputs.
    dtype : dtype, optional
        The dtype of floating-point inputs. By default that of the parameters, else JAX's default.

    Examples
    --------
    >>> import unifiedig as uig
    >>> model = uig.JaxModel(lambda x: x[:, 0] * x[:, 1])
    >>> uig.Explainer(model, background=0)([[2.0, 3.0]]).values.round(4)
    array([[3., 3.]])
    """

    fn: Callable[..., Any]
    params: Any = None
    vectorize: bool = False
    call_kwargs: Mapping[str, Any] | None = None
    output_names: Sequence[Any] | None = None
    dtype: Any = None


@dataclass(frozen=True, eq=False, repr=False)
class TensorFlowModel(_FunctionWrapper):
    """A differentiable TensorFlow function of a batch. A Keras model needs no wrapper.

    Parameters
    ----------
    fn : callable
        Called as ``fn(x, **call_kwargs)``. For several inputs, `x` is a tuple or dict like X.
    call_kwargs, output_names : optional
        As for `JaxModel`.
    dtype : dtype, optional
        The dtype of floating-point inputs. By default that of the function's variables, else float32.

    Examples
    --------
    >>> import unifiedig as uig
    >>> model = uig.TensorFlowModel(lambda x: x[:, 0] * x[:, 1])
    >>> uig.Explainer(model, background=0)([[2.0, 3.0]]).values.round(4)
    array([[3., 3.]])
    """

    fn: Callable[..., Any]
    call_kwargs: Mapping[str, Any] | None = None
    output_names: Sequence[Any] | None = None
    dtype: Any = None


@dataclass(frozen=True, eq=False, repr=False)
class TextModel:
    """A transformers model with its tokenizer, explained on strings with one value per token.

    The model's head says what a call's `target` is, and what is explained:

    - causal or encoder-decoder: a continuation, by default the most likely next token; its log-probability
    - masked: a word, by default the most likely; its log-probability at the mask
    - question answering: an answer in the context, by default the predicted one; its start logit plus its end logit
    - token classification: ``(word index, label)``; that label's centered score at that word
    - any other, or a `TorchModel` with an `output`: a class or an output, as for any network

    Parameters
    ----------
    model : transformers.PreTrainedModel, or a `TorchModel` of one
    tokenizer : transformers.PreTrainedTokenizerBase
    """

    model: Any
    tokenizer: Any
