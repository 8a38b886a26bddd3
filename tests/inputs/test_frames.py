import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

import unifiedig as uig
from tests.cases.data import NAMES, make_table

FRAME, Y = make_table()
FRAME = FRAME.astype({"weights": int, "is_new": bool})
FRAME.loc[::7, "age"] = np.nan
CONTAINERS = {
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "pandas on arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars decimals": lambda frame: pl.from_pandas(frame).with_columns(pl.col("rows").cast(pl.Decimal(5, 1))),
}


@pytest.mark.parametrize("form", CONTAINERS)
@pytest.mark.parametrize("fitted_on", [pd.DataFrame, pl.from_pandas])
def test_frame_libraries_match_pandas(form, fitted_on):
    model = HistGradientBoostingRegressor(max_iter=10).fit(fitted_on(FRAME), Y)
    expected = uig.Explainer(model, FRAME[:20])(FRAME[20:40])
    result = uig.Explainer(model, CONTAINERS[form](FRAME[:20]))(CONTAINERS[form](FRAME[20:40][NAMES[::-1]]))
    np.testing.assert_allclose(result.values[:, ::-1], expected.values, atol=1e-12)
    assert result.feature_names == NAMES[::-1]


def test_lazy_frame_raises():
    with pytest.raises(TypeError, match="collect it first"):
        uig.Explainer(HistGradientBoostingRegressor(max_iter=1).fit(FRAME, Y), pl.from_pandas(FRAME).lazy())


def test_saved_frame_round_trips(tmp_path):
    frame = uig.Explainer(HistGradientBoostingRegressor(max_iter=5).fit(FRAME, Y), FRAME[:9])(FRAME[5:]).to_frame()
    frame.to_parquet(tmp_path / "result.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "result.parquet"), frame)


def test_arrow_dictionary_keeps_numeric_categories():
    frame = FRAME.astype({"weights": "category"})
    explainer = uig.Explainer(HistGradientBoostingRegressor(max_iter=10).fit(frame, Y), frame[:20])
    np.testing.assert_array_equal(explainer(CONTAINERS["arrow"](frame)).values, explainer(frame).values)
