"""Finds the adapter for a model's type. Adapters, and their libraries, are loaded on demand."""

from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from os import PathLike
from typing import Any, cast

from unifiedig._adapters.mutation import MutationDetector
from unifiedig._adapters.sklearn.public_calls import attach_public_calls
from unifiedig._ir import (
    Adapter,
    AdapterContext,
    Bindable,
    Options,
    RejectedModelError,
    TranslatedModel,
    UnsupportedModelError,
)
from unifiedig._ir.adapter import has_prediction_method

#: Maps the package that defines a class to the `_adapters` modules whose `ADAPTERS` may list the class name.
_ADAPTER_MODULES = {
    "sklearn": (
        "sklearn.linear",
        "sklearn.trees",
        "sklearn.smooth",
        "sklearn.pipeline",
        "sklearn.meta",
        "sklearn.bayes",
    ),
    "imblearn": ("sklearn.pipeline",),
    "xgboost": ("xgboost.adapter",),
    "lightgbm": ("lightgbm.adapter",),
    "catboost": ("catboost.adapter",),
    "interpret": ("interpret",),
    "statsmodels": ("statsmodels.adapter",),
    "skorch": ("network_estimators",),
    "torch": ("torch.adapter",),
    "keras": ("keras.adapter", "network_estimators"),
    "sentence_transformers": ("sentence_transformers.adapter",),
    "transformers": ("transformers",),
    "unifiedig": ("wrappers",),
}
#: A subclass that redefines one of these no longer computes what its parent's fitted attributes describe.
_PREDICTION_METHODS = frozenset({
    "predict", "predict_proba", "predict_log_proba", "decision_function", "score_samples", "inplace_predict",
    "_predict", "_decision_function", "_raw_predict", "_linear_predictor", "_forward_pass_fast",
    "_validate_X_predict", "_preprocess_X",
})  # fmt: skip
#: Adapters of these packages execute the model instead of parsing it, so they accept any subclass.
_EXECUTED_PACKAGES = frozenset({"torch", "keras", "sentence_transformers"})
#: These packages' estimators are translated part by part, so the whole is verified against its public methods too.
_SKLEARN_PACKAGES = frozenset({"sklearn", "imblearn"})
#: The packages whose adapter modules may have `DATASETS`, from the name of a data container's class to its converter.
_DATASET_PACKAGES = frozenset({"xgboost", "lightgbm", "catboost"})
_UNSUPPORTED_HINT = (
    "For exact values, add an adapter with unifiedig.extend.register. If the model takes only numbers, pass "
    "fallback='finite_difference' for a smooth regressor or decision_function, or fallback='tree_numeric' for trees."
)

REGISTERED_ADAPTERS: dict[type, Adapter] = {}


class Translation:
    """A model's translation, with the detector of later changes to the model."""

    def __init__(self, model: Any, options: Options) -> None:
        self._detector = MutationDetector()
        self._model = model
        self._context = AdapterContext(options, self._translate_and_track)
        self.result: TranslatedModel
        try:
            self.result = self._translate_and_track(model, self._context)
            if _get_package(type(model)) in _SKLEARN_PACKAGES:
                self.result = attach_public_calls(model, self.result, options)
        except RejectedModelError as error:
            self.result = self.translate_black_box(error)

    def translate_black_box(self, error: RejectedModelError) -> Bindable:
        """Return the whole model as a black box if `fallback="black_box"`; otherwise raise `error` with that hint."""
        model = self._model
        options = self._context.options
        if not _can_predict(model):
            raise error
        if options.fallback == "black_box":
            self._detector.add(model)
            return cast(Bindable, _translate_numerically(model, self._context))
        condition = "" if options.attribute_after is None else " and no attribute_after"
        error.args = (f"{error} With fallback='black_box'{condition}, it is explained by calling it.".strip(),)
        raise error

    def _translate_and_track(self, model: Any, context: AdapterContext) -> TranslatedModel:
        result = _translate_with_fallback(model, context)
        self._detector.add(model)
        return result

    def check_model_unchanged(self) -> None:
        """Raise `RuntimeError` if the model has changed since it was translated."""
        self._detector.check()


def convert_dataset(data: Any, argument: str) -> Any:
    """Return the table that a library's container, such as a `DMatrix`, holds. Other `data` is returned unchanged."""
    for cls in type(data).__mro__:
        package = _get_package(cls)
        if package not in _DATASET_PACKAGES:
            continue
        converters = getattr(import_module(f"unifiedig._adapters.{package}.adapter"), "DATASETS", {})
        if cls.__name__ in converters:
            return converters[cls.__name__](data, argument)
    return data


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _translate_with_fallback(model: Any, context: AdapterContext) -> TranslatedModel:
    try:
        return _find_adapter(model)(model, context)
    except UnsupportedModelError:
        # These two fallbacks can replace a component of a model; "black_box" only replaces the whole model.
        if context.options.fallback not in ("finite_difference", "tree_numeric"):
            raise
    return _translate_numerically(model, context)


def _translate_numerically(model: Any, context: AdapterContext) -> TranslatedModel:
    return import_module("unifiedig._adapters.fallbacks").translate(model, context)


def _can_predict(model: Any) -> bool:
    return (has_prediction_method(model) or callable(model)) and not isinstance(model, type)


@cache
def _load_plugins() -> None:
    for entry in entry_points(group="unifiedig.adapters"):
        entry.load()()


def _find_adapter(model: Any) -> Adapter:
    """Return the adapter of the nearest class in the model's MRO, unless a prediction method is overridden."""
    if isinstance(model, type):
        raise TypeError(f"model is the class {model.__name__}; pass a fitted instance of it.")
    _load_plugins()
    name = type(model).__name__
    overridden = set[str]()
    patched = _PREDICTION_METHODS & getattr(model, "__dict__", {}).keys()
    for cls in type(model).__mro__:
        package = _get_package(cls)
        adapter = REGISTERED_ADAPTERS.get(cls) or _find_builtin_adapter(package, cls.__name__)
        if adapter and cls not in REGISTERED_ADAPTERS and package != "unifiedig":
            overridden |= patched
        if adapter and overridden and package not in _EXECUTED_PACKAGES:
            raise UnsupportedModelError(
                f"{name} overrides {', '.join(sorted(overridden))} of {cls.__name__}, so its adapter does not apply. "
                + _UNSUPPORTED_HINT
            )
        if adapter:
            return adapter
        overridden |= _PREDICTION_METHODS & vars(cls).keys()
    if callable(model) and not hasattr(model, "predict"):
        raise UnsupportedModelError(
            f"model is a bare callable ({name}). If it is written in a framework, wrap it as "
            "unifiedig.TorchModel(fn), unifiedig.JaxModel(fn) or unifiedig.TensorFlowModel(fn). If it takes only "
            "numbers, pass fallback='finite_difference' for a smooth function or fallback='tree_numeric' for trees."
        )
    if model is None or isinstance(model, str | PathLike) or hasattr(type(model), "shape"):
        raise TypeError(f"model is a {name}; pass a fitted model first and the background second.")
    if not _can_predict(model):
        raise UnsupportedModelError(
            f"No adapter supports {name}, and it has no predict method. Pass a function that calls it on a table, "
            "with fallback='black_box', or add an adapter with unifiedig.extend.register."
        )
    raise UnsupportedModelError(f"No adapter supports {name}. " + _UNSUPPORTED_HINT)


def _find_builtin_adapter(package: str, name: str) -> Adapter | None:
    tables = (import_module(f"unifiedig._adapters.{module}").ADAPTERS for module in _ADAPTER_MODULES.get(package, ()))
    return next((table[name] for table in tables if name in table), None)
