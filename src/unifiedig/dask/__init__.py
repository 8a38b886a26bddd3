"""Explains a Dask DataFrame or array, partition by partition."""

from copy import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._explainer import Explainer, LossExplainer
from unifiedig._inputs.containers import get_input_shape
from unifiedig._ir.labels import is_shared_target

try:
    import cloudpickle
    import dask
    import dask.array as da
    import dask.dataframe as dd
except ImportError as error:
    raise ImportError('unifiedig.dask needs Dask: pip install "dask[dataframe,distributed]"') from error

from unifiedig.dask._dtypes import find_converters
from unifiedig.dask._meta import infer_meta
from unifiedig.dask._partitions import convert_array_to_frame, partition_like
from unifiedig.dask._tasks import TaskConfig, explain_partition

__all__ = ["explain"]

_COLLECTION_TYPES = (dd.DataFrame, dd.Series, da.Array)


def explain(
    explainer: Explainer | LossExplainer,
    X: Any,
    *,
    target: Any = None,
    versus: Any = None,
    y: Any = None,
    offset: Any = None,
    integration_error: bool = False,
) -> Any:
    """Return a lazy Dask DataFrame with the columns of ``Explanation.to_frame(data=False)``.

    If the explainer has ``standard_error=True``, each attribution column also has a ``standard_error[column]``.

    Parameters
    ----------
    explainer : Explainer or LossExplainer
        Each worker loads it once. Each task uses one thread, unless the explainer sets `n_jobs`.
    X : Dask DataFrame, Series of texts, or array
        The result has the same index and partitions. An array's rows are numbered from zero.
    target, versus : label, "predicted", or Dask Series or array, optional
        For an `Explainer`. A Dask collection, here and below, has an entry for each row and is partitioned like X.
        Within each partition, a Series or DataFrame is matched to X by index label, and an array by position.
    y : Dask Series, DataFrame or array
        For a `LossExplainer`.
    offset : number, or Dask Series, DataFrame or array, optional
    integration_error : bool, default False
        Whether to add an ``integration_error`` column.
    """
    if not isinstance(X, _COLLECTION_TYPES):
        raise TypeError(f"X must be a Dask DataFrame or array, but got {type(X).__name__}; call the explainer on it.")
    arguments = {"target": target, "versus": versus, "y": y, "offset": offset}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    _check_arguments(arguments, is_loss=isinstance(explainer, LossExplainer))
    explainer = copy(explainer)
    explainer._binding = explainer._binding.replace_options(
        n_jobs=explainer._binding.options.n_jobs or 1, progress=False
    )

    is_array = isinstance(X, da.Array)
    frame = convert_array_to_frame(X) if is_array else X
    collections = {
        name: partition_like(X, value, name)
        for name, value in arguments.items()
        if isinstance(value, _COLLECTION_TYPES)
    }
    config = TaskConfig(
        row_shape=X.shape[1:] if is_array else None,
        converters={} if is_array else find_converters(frame._meta, explainer._binding.bound_model.background),
        scalar_arguments={name: value for name, value in arguments.items() if name not in collections},
        partitioned_names=tuple(collections),
        include_integration_error=integration_error,
        paired_row_count=_count_paired_rows(explainer, X),
    )
    meta = infer_meta(explainer, frame, collections, config)
    # The scheduler does not unpickle bytes, so it needs no model library.
    pickled_explainer = dask.delayed(bytes)(cloudpickle.dumps(explainer))
    task = partial(explain_partition, config=config, empty_result=meta)
    return dd.map_partitions(task, frame, pickled_explainer, *collections.values(), meta=meta)


def _check_arguments(arguments: dict[str, Any], *, is_loss: bool) -> None:
    """Raise unless the explainer takes each argument, and each is either a scalar or a Dask collection."""
    unsupported_names = {"target", "versus"} if is_loss else {"y"}
    if is_loss != isinstance(arguments.get("y"), _COLLECTION_TYPES) or unsupported_names & arguments.keys():
        raise TypeError("A LossExplainer takes y, as a Dask collection partitioned like X; an Explainer takes target.")
    for name, value in arguments.items():
        if isinstance(value, _COLLECTION_TYPES):
            continue
        is_scalar = np.ndim(value) == 0 if name == "offset" else is_shared_target(value)
        if is_scalar:
            continue
        scalar = "one number" if name == "offset" else "one label or 'predicted'"
        raise ValueError(
            f"{name} must be {scalar}, or a Dask collection partitioned like X, but got {type(value).__name__}. "
            "Convert it with dask.dataframe.from_pandas or dask.array.from_array."
        )


def _count_paired_rows(explainer: Explainer | LossExplainer, X: Any) -> int | None:
    """Validate a paired background. Return the row count of X if rows are paired by position, and otherwise None."""
    if not explainer._binding.options.paired:
        return None
    baselines = explainer.background.rows
    if not isinstance(X, da.Array):
        if not isinstance(baselines, pd.DataFrame | pd.Series):
            raise ValueError(
                "With paired=True, a Dask DataFrame is matched to its baselines by index label, but background is a "
                f"{type(baselines).__name__}. Give the explainer a pandas background with X's labels."
            )
        return None
    if get_input_shape(baselines)[:1] != (len(X),):
        raise ValueError(
            f"With paired=True, X has {len(X)} rows but background has shape {get_input_shape(baselines)}. Pass "
            "baselines for each row, in the same order."
        )
    return len(X)
