"""The public explainer classes."""

from collections.abc import Sequence
from dataclasses import replace
from inspect import signature
from typing import Any, Literal

import pandas as pd

from unifiedig._archive import FilePath
from unifiedig._binding import Background, Binding
from unifiedig._deletion import DEFAULT_FRACTIONS, compute_deletion_curve
from unifiedig._engine import scales
from unifiedig._engine.call import ExplanationCall
from unifiedig._engine.executor import OutputSpec, explain_request
from unifiedig._engine.interactions import compute_interactions
from unifiedig._explainer_file import save_binding
from unifiedig._explanation import Explanation, wrap_record
from unifiedig._explanation.interactions import Interactions
from unifiedig._inputs.arguments import align_argument, order_output_columns
from unifiedig._ir import CallArguments, Options
from unifiedig._ir.options import MissingValues
from unifiedig._ir.request import PER_TOKEN_ERROR
from unifiedig._networks.text_spans import align_spans


class Explainer:
    """Explains a fitted model's output with Integrated Gradients.

    Parameters
    ----------
    model
        A fitted estimator, pipeline, booster or network, or one of the wrappers such as `TorchModel`.
    background : optional
        The baselines: a scalar, one row, a table of rows, or an object with ``rows`` and ``weights``.
        Every row of X is compared with every baseline, unless `paired`. Only text and image models have a default:
        each token is compared with its absence, and an image gives a heat map of shape (height, width).
    baseline_weights : array of shape (n_baselines,), optional
        Normalized to sum to one. Equal by default.
    output_scale : {"auto", "probability", "log_probability", "margin"}, default "auto"
        What is explained. By default a regressor's prediction and a classifier's scores; ``"margin"`` is a
        regressor's score before its link.
    paired : bool, default False
        Compare each row only with its own baselines: by index label if both are pandas objects, else by position.
        A background of shape (n_samples, k, *features), or a repeated label, gives a row several.
    n_baselines : int, optional
        Replace the background by this many weighted rows, selected to minimize the change in the values.
    standard_error : bool, default False
        Also estimate how much the values would vary between random backgrounds of this size.
    n_steps : int, optional
        Integrate a smooth model with this many Gauss-Legendre nodes instead of exactly or adaptively, or a black
        box with this many steps. From 1 to 20,000. Linear and tree models ignore it.
    completeness_atol, completeness_rtol : float, optional
        A row is incomplete when its error exceeds ``atol + rtol * (the change explained)``. By default `atol` is
        the model's rounding and `rtol` depends on the solver.
    check_completeness : bool, default True
        Whether to report rows that are incomplete or whose estimated integration error exceeds 10%.
    on_incomplete : {"warn", "raise"}, default "warn"
        Whether such rows cause a `RuntimeWarning` or a `RuntimeError`.
    fallback : {"black_box", "finite_difference", "tree_numeric"}, optional
        The numerical method for a model without an adapter: respectively for any function of rows, a smooth one,
        or a piecewise constant one.
    finite_difference_step : float, default 1e-5
        The step size, relative to each feature's scale.
    finite_difference_batch_size : int, default 8192
        The maximum number of rows in one call of the model.
    tree_grid_size : int, default 1024
        The number of intervals per path that ``"tree_numeric"`` scans for jumps, at most 1,048,576.
    tree_max_refine : int, default 4
        How many times an interval in which several features act is shortened fourfold, from 0 to 52.
    probability_floor : float, optional
        The minimum class probability, between 0 and 0.5, for classifiers that return only probabilities.
    feature_names : list of str, optional
        The names of the columns of arrays and sparse matrices. Data frames and dicts are matched to them by name.
    categorical_features : list of str or int, or "all", optional
        Additional columns of a tree model or black box that switch at the midpoint instead of being interpolated.
        ``"all"`` switches every feature of any model on a table, which gives interventional Shapley values.
    missing_values : number, list of numbers or dict, optional
        Codes that stand for a missing value, in all columns or by column name or position. The model still receives
        the code, and a feature with a code at either endpoint of a path switches at the midpoint.
    attribute_after : str, optional
        Attribute to the outputs of this pipeline step or network layer.
    output_kind : {"auto", "regression", "classification", "multilabel"}, default "auto"
        What a network's outputs are; ``"multilabel"`` means independent logits. If the model declares nothing, a
        vector is explained as class scores with a warning, and an integer `target` as it is returned.
    gradient_batch_size : int, optional
        The maximum number of points in one pass through a network.
    device : {"cpu", "cuda"}, default "cpu"
        Where tree kernels run. ``"cuda"`` supports sums of trees without a link. A network runs where its weights are.
    n_jobs : int, optional
        Threads to use; all cores by default.
    progress : bool, optional
        By default a bar appears after a few seconds in a terminal or notebook.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> model = LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [0, 2, 3])
    >>> Explainer(model, background=0)([1, 1]).values.round(6)
    array([[2., 3.]])
    """

    def __init__(
        self,
        model: Any,
        background: Any = None,
        *,
        baseline_weights: Any = None,
        output_scale: Literal["auto", "probability", "log_probability", "margin"] = "auto",
        paired: bool = False,
        n_baselines: int | None = None,
        standard_error: bool = False,
        n_steps: int | None = None,
        completeness_atol: float | None = None,
        completeness_rtol: float | None = None,
        check_completeness: bool = True,
        on_incomplete: Literal["warn", "raise"] = "warn",
        fallback: Literal["black_box", "finite_difference", "tree_numeric"] | None = None,
        finite_difference_step: float = Options.finite_difference_step,
        finite_difference_batch_size: int = Options.finite_difference_batch_size,
        tree_grid_size: int = Options.tree_grid_size,
        tree_max_refine: int = Options.tree_max_refine,
        probability_floor: float | None = None,
        feature_names: Sequence[str] | None = None,
        categorical_features: Literal["all"] | Sequence[str | int] | None = None,
        missing_values: MissingValues | None = None,
        attribute_after: str | None = None,
        output_kind: Literal["auto", "regression", "classification", "multilabel"] = "auto",
        gradient_batch_size: int | None = None,
        device: Literal["cpu", "cuda"] = "cpu",
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        option_values = {name: value for name, value in locals().items() if name in Options.__dataclass_fields__}
        self._binding = Binding(model, background, baseline_weights, Options(**option_values))

    @property
    def background(self) -> Background:
        """The baselines in use, which another explainer can take as its background."""
        return self._binding.background

    def save(self, path: FilePath) -> None:
        """Write the options and the baselines in use to a file for `load_explainer`. The model is not included."""
        save_binding(self._binding, path)

    def __repr__(self) -> str:
        return f"Explainer({self._binding.describe()})"

    def __call__(
        self,
        X: Any,
        target: Any = None,
        *,
        versus: Any = None,
        offset: Any = None,
        per_token: bool = False,
        spans: Any = None,
    ) -> Explanation:
        """Explain one row or many.

        Parameters
        ----------
        X
            Rows in the form that the model takes. Data frames are matched by column name, arrays by position.
            If X is a pandas object, a pandas `target`, `versus` or `offset` is matched to it by index label.
        target : label, tuple, list or array of shape (n_samples,), or "predicted", optional
            Keep one class or output. A tuple is one index into a shaped output, and a list has an entry for each row.
            For a language model it is a continuation, a word or an answer; see `TextModel`.
        versus : optional
            Like `target`. The difference between the two is explained.
        offset : array of shape (n_samples,) or (n_samples, n_outputs), optional
            Enters the raw score as the library's own offset does, and stays fixed along the path.
        per_token : bool, default False
            Explain each token of a language model's continuation on its own.
        spans : list, optional
            The parts of each text that move; the other tokens stay fixed. A list of substrings that each occur once, or
            of character offsets, or one such list for each row. Offsets are ``(start, end)``, or for a pair or chat
            ``(segment, start, end)``. ``group("spans")`` then gives one value for each span.
        """
        binding = self._binding
        arguments = self._align_arguments(X, CallArguments(offset, target, versus, per_token, spans))
        request = binding.create_request(X, arguments)
        if per_token and not request.outputs.resolved:
            raise ValueError(PER_TOKEN_ERROR)
        replicate_request = binding.create_replicate_request(request, X, arguments)
        call = ExplanationCall(request, replicate_request, arguments, binding.plans)
        return wrap_record(call.explain())

    def compute_interactions(
        self, X: Any, features: Any = None, target: Any = None, *, versus: Any = None, offset: Any = None
    ) -> Interactions:
        """Divide each attribution into one part for each other feature, and a remainder.

        Parameters
        ----------
        X
            Rows of a table, or arrays for a network.
        features : list of str or int, optional
            Compute only the interactions with these features, in proportionally less time and memory.
        target, versus, offset : optional
            As in the call.

        Returns
        -------
        Interactions
            ``values[r, i, j]`` is the part of feature i's attribution that disappears when feature j stays at each
            baseline's value.
        """
        binding = self._binding
        arguments = self._align_arguments(X, CallArguments(offset, target, versus))
        request = binding.create_request(X, arguments)
        replicate_request = binding.create_replicate_request(request, X, arguments)
        call = ExplanationCall(request, replicate_request, arguments, binding.plans)
        return Interactions(compute_interactions(call, features))

    def compute_deletion_curve(
        self,
        X: Any,
        explanation: Explanation,
        fractions: Sequence[float] = DEFAULT_FRACTIONS,
        *,
        target: Any = None,
        versus: Any = None,
        offset: Any = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Compute the explained output as each row's features are moved to the baseline, in the order of their values.

        Parameters
        ----------
        X
            The rows that were explained.
        explanation : Explanation
            Their explanation, with one output.
        fractions : sequence of float, default (0, 0.1, ..., 1)
            The fractions of the features to delete, each rounded to the nearest feature count.
        target, versus : optional
            As in the call. By default they are read from ``explanation.output_names``.
        offset : optional
            As in the call.
        seed : int, default 0
            Seeds the random order, which also depends on the row's data.

        Returns
        -------
        DataFrame
            The columns are ``row``, ``order`` (``"largest"``, ``"smallest"`` or ``"random"`` values first),
            ``fraction`` and ``output``, which is averaged over the background.

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> explainer = Explainer(LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [1, 3, 4]), background=0)
        >>> curve = explainer.compute_deletion_curve([1, 1], explainer([1, 1]), fractions=[0, 0.5, 1])
        >>> curve.query("order == 'largest'").output.round(6).tolist()
        [6.0, 3.0, 1.0]
        """
        arguments = self._align_arguments(X, CallArguments(offset, target, versus))
        return compute_deletion_curve(self._binding, X, explanation, arguments, fractions, seed)

    def _align_arguments(self, X: Any, arguments: CallArguments) -> CallArguments:
        """Return `arguments` in the row order of X."""
        if arguments.target is None and arguments.versus is not None:
            raise ValueError("versus is compared with a target; pass target as well, such as target='predicted'.")
        labels = self._binding.get_row_labels(X)
        return arguments._replace(
            offset=align_argument(arguments.offset, "offset", X, labels),
            target=align_argument(arguments.target, "target", X, labels),
            versus=align_argument(arguments.versus, "versus", X, labels),
            spans=align_spans(arguments.spans, labels),
        )


class LossExplainer:
    """Explains each row's loss against its own label.

    Parameters
    ----------
    model, background, **options
        As for `Explainer`.
    loss : {"squared_error", "log_loss"}, default "squared_error"
        Squared error for a regressor, summed over its outputs; log loss for a classifier, summed over the labels of
        a multilabel one.
    direction : {"loss_change", "loss_reduction"}, default "loss_change"
        ``"loss_reduction"`` negates the values, so that a feature which helps is positive.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> model = LinearRegression().fit([[0, 0], [1, 0], [0, 1]], [0, 2, 3])
    >>> LossExplainer(model, background=0)([1, 1], y=5).values.round(6)
    array([[-10., -15.]])
    """

    def __init__(
        self,
        model: Any,
        background: Any = None,
        *,
        loss: Literal["squared_error", "log_loss"] = "squared_error",
        direction: Literal["loss_change", "loss_reduction"] = "loss_change",
        baseline_weights: Any = None,
        **options: Any,
    ) -> None:
        if loss not in ("squared_error", "log_loss"):
            raise ValueError(f"loss must be 'squared_error' or 'log_loss', but got {loss!r}.")
        if direction not in ("loss_change", "loss_reduction"):
            raise ValueError(f"direction must be 'loss_change' or 'loss_reduction', but got {direction!r}.")
        if unknown := options.keys() - signature(Explainer).parameters.keys():
            raise TypeError(f"LossExplainer has no option {min(unknown)!r}; help(unifiedig.Explainer) lists them.")
        self._loss = loss
        self._direction = direction
        self._binding = Binding(model, background, baseline_weights, replace(Options(**options), loss=loss))
        if self._binding.bound_model.outputs is not None:
            scales.check_loss(loss, self._binding.bound_model.outputs)

    @property
    def background(self) -> Background:
        """As for `Explainer`."""
        return self._binding.background

    def save(self, path: FilePath) -> None:
        """As for `Explainer`."""
        save_binding(self._binding, path, self._direction)

    def __repr__(self) -> str:
        return f"LossExplainer({self._binding.describe()})"

    def __call__(self, X: Any, y: Any, *, offset: Any = None, spans: Any = None) -> Explanation:
        """Explain the loss of `X` against `y`, which holds one value or class for each row.

        For a multilabel model, `y` holds 0 or 1 for each row and label. `spans` is as for `Explainer`.
        """
        labels = self._binding.get_row_labels(X)
        y = align_argument(y, "y", X, labels)
        arguments = CallArguments(align_argument(offset, "offset", X, labels), y, spans=align_spans(spans, labels))
        request = self._binding.create_request(X, arguments)
        y = order_output_columns(y, request.outputs.labels)
        scale = scales.build_loss_scale(self._loss, request.outputs, self._binding.options, y, request.n_rows)
        replicate_request = self._binding.create_replicate_request(request, X, arguments)
        record, _ = explain_request(request, OutputSpec(scale), self._binding.plans, replicate_request)
        if self._direction == "loss_reduction":
            record = replace(record, layout=record.layout.scale_values(-1.0))
        return wrap_record(record)
