"""Reads the categories that XGBoost 3.1 and later store with a model."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from unifiedig._inputs.category_codes import CategoryEncoder, FittedCategoryEncoder

#: XGBoost's type codes for integer categories. It serializes unsigned integers as signed.
_INTEGER_DTYPES = dict(enumerate(["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], start=9))


def read_categories(model: dict[str, Any]) -> dict[int, CategoryEncoder]:
    """Return an encoder, by column index, for each column that had the category dtype in training."""
    stored = model.get("cats", {}).get("enc", ())
    return {j: _build_encoder(column) for j, column in enumerate(stored) if len(column["values"])}


def _build_encoder(stored: dict[str, Any]) -> CategoryEncoder:
    # On an unseen category, XGBoost either fails or silently substitutes the next known one.
    if "offsets" not in stored:
        numbers = np.asarray(stored["values"]).astype(_INTEGER_DTYPES[stored["type"]])
        return FittedCategoryEncoder(pd.Index(numbers), reject_unseen=True)
    text = np.array(stored["values"], int).astype(np.uint8).tobytes()
    names = [text[start:end] for start, end in pairwise(stored["offsets"])]
    return FittedCategoryEncoder([name.decode(errors="surrogateescape") for name in names], reject_unseen=True)
