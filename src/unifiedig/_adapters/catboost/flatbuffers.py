"""CatBoost's binary model, which is made of FlatBuffers tables.

Its JSON export is slow, and drops one of two statistics that differ only in the target that they describe.
"""

import struct
from typing import Any, NamedTuple

import catboost
import numpy as np

from unifiedig._ir import Array, UnsupportedModelError

_FLOAT_SPLIT = np.dtype([("feature", "<i4"), ("border", "<f4")])
_ONE_HOT_SPLIT = np.dtype([("feature", "<i4"), ("level", "<i4")])
_BUCKET = np.dtype([("key", "<u8"), ("row", "<u4")])
_EMPTY_BUCKET_KEY = np.uint64(2**64 - 1)
_CTR_KINDS = ("Borders", "Buckets", "Mean", "Mean", "Counter", "Counter")
_NAN_IS_TRUE = 2
_CORRUPT_TABLE_ERROR = (
    "model has corrupt category statistics, so its own predictions are invalid. CatBoost can leave a copied or loaded "
    "model in this state when it is fitted again. Fit a new instance: type(model)(**model.get_params()).fit(X, y)."
)


class _Record(NamedTuple):
    """A FlatBuffers table. Its fields are numbered in the order of the schema."""

    data: memoryview
    position: int

    def _unpack(self, code: str, position: int) -> Any:
        return struct.unpack_from("<" + code, self.data, position)[0]

    def _locate_field(self, field_index: int) -> int:
        """Return the byte position of a field, or 0 if it has its default value."""
        vtable = self.position - self._unpack("i", self.position)
        offset = (
            self._unpack("H", vtable + 4 + 2 * field_index) if 4 + 2 * field_index < self._unpack("H", vtable) else 0
        )
        return offset and self.position + offset

    def follow_offset(self, position: int) -> "_Record":
        return _Record(self.data, position + self._unpack("I", position))

    def read_scalar(self, field_index: int, code: str = "i", default: float = 0) -> Any:
        return self._unpack(code, position) if (position := self._locate_field(field_index)) else default

    def read_record(self, field_index: int) -> "_Record":
        return self.follow_offset(self._locate_field(field_index))

    def read_array(self, field_index: int, dtype: Any) -> Array:
        if not self._locate_field(field_index):
            return np.empty(0, dtype)
        position = self.read_record(field_index).position
        return np.frombuffer(self.data, dtype, self._unpack("I", position), position + 4)

    def read_records(self, field_index: int) -> list["_Record"]:
        first = self.read_record(field_index).position + 4
        return [self.follow_offset(first + 4 * k) for k in range(len(self.read_array(field_index, "<u4")))]


class NumericFeature(NamedTuple):
    feature: int
    position: int
    borders: Array
    missing_left: bool


class CtrBase(NamedTuple):
    """The key of a table of counts. Features are indexed among those of the same type."""

    categories: tuple[int, ...]
    borders: tuple[tuple[int, float], ...]
    one_hot_splits: tuple[tuple[int, int], ...]
    kind: str
    #: Distinguishes the variants of a kind, and the targets.
    variant: tuple[int, int]


class CtrFeature(NamedTuple):
    base: CtrBase
    target_border: int
    #: The prior's numerator and denominator, then the shift and the scale.
    constants: Array
    borders: Array


class CtrTable(NamedTuple):
    keys: Array  # (entries,) sorted hashes
    counts: Array  # (entries, 1 or classes), or sums and their sizes
    total: int


class SerializedModel(NamedTuple):
    #: Fitted on a table with column names.
    has_feature_names: bool
    numeric: list[NumericFeature]
    #: Each categorical feature's column index, and the hashes of its one-hot encoded categories.
    categorical: dict[int, int]
    one_hot: dict[int, list[int]]
    statistics: list[CtrFeature]
    tables: dict[CtrBase, CtrTable]
    #: The split of each tree level or node, as an index into all borders, one-hot categories and CTR borders.
    splits: Array
    sizes: Array
    value: Array  # (leaves, outputs)
    #: Non-symmetric trees only: (nodes, 2) relative offset of each child, or 0 for the node's leaf.
    child_offsets: Array
    leaves: Array


def read_serialized_model(model: catboost.CatBoost) -> SerializedModel:
    data = memoryview(model._serialize_model())
    if data[:4] != b"CBM1":
        raise UnsupportedModelError("This version of CatBoost stores its models in a form that is not read.")
    core, position = _read_size_prefixed(data, 4)
    trees = core.read_record(1)
    tables = {}
    if len(core.read_array(3, "<u4")):
        (count,) = struct.unpack_from("<I", data, position)
        position = position + 4
        for _ in range(count):
            table, position = _read_size_prefixed(data, position)
            base = _read_ctr_base(table.read_record(0))
            tables[base] = _read_ctr_table(table, base.kind)
    categorical = trees.read_records(4)
    numeric = trees.read_records(5)
    output_count = trees.read_scalar(0)
    return SerializedModel(
        any(len(feature.read_array(2, "u1")) for feature in categorical)
        or any(len(feature.read_array(4, "u1")) for feature in numeric),
        [
            NumericFeature(
                feature.read_scalar(1),
                feature.read_scalar(2),
                feature.read_array(3, "<f4"),
                feature.read_scalar(5, "b") != _NAN_IS_TRUE,
            )
            for feature in numeric
        ],
        {feature.read_scalar(0): feature.read_scalar(1) for feature in categorical},
        {feature.read_scalar(0): feature.read_array(1, "<i4").tolist() for feature in trees.read_records(6)},
        [_read_ctr_feature(feature) for feature in trees.read_records(7)],
        tables,
        trees.read_array(1, "<i4"),
        trees.read_array(2, "<i4").astype(int),
        trees.read_array(8, "<f8").reshape(-1, output_count),
        trees.read_array(10, ("<u2", 2)).reshape(-1, 2),
        trees.read_array(11, "<u4") // output_count,
    )


def _read_size_prefixed(data: memoryview, position: int) -> tuple[_Record, int]:
    """Return the size-prefixed table at `position` and the position after it."""
    return _Record(data, 0).follow_offset(position + 4), position + 4 + struct.unpack_from("<I", data, position)[0]


def _read_ctr_base(base: _Record) -> CtrBase:
    parts = [
        base.read_record(0).read_array(*field).tolist() for field in enumerate(["<i4", _FLOAT_SPLIT, _ONE_HOT_SPLIT])
    ]
    return CtrBase(
        tuple(parts[0]),
        tuple(parts[1]),
        tuple(parts[2]),
        _CTR_KINDS[base.read_scalar(1, "b")],
        (base.read_scalar(1, "b"), base.read_scalar(2)),
    )


def _read_ctr_feature(feature: _Record) -> CtrFeature:
    ctr = feature.read_record(0)
    constants = np.array([ctr.read_scalar(k, "f", default) for k, default in enumerate([0, 1, 0, 1], 2)], np.float32)
    return CtrFeature(_read_ctr_base(ctr.read_record(0)), ctr.read_scalar(1), constants, feature.read_array(1, "<f4"))


def _read_ctr_table(table: _Record, kind: str) -> CtrTable:
    buckets = table.read_array(1, "u1").view(_BUCKET)
    blob = table.read_array(2, "u1")
    buckets = buckets[buckets["key"] != _EMPTY_BUCKET_KEY]
    buckets = buckets[buckets["key"].argsort()]
    column_count = {"Mean": 2, "Counter": 1}.get(kind) or table.read_scalar(4)
    counts = blob.view("<i4")
    if len(counts) % column_count or (buckets["row"] >= len(counts) // column_count).any():
        raise ValueError(_CORRUPT_TABLE_ERROR)
    counts = counts.reshape(-1, column_count)
    if kind == "Mean":
        counts = np.c_[counts[:, 0].view("<f4"), counts[:, 1]]
    return CtrTable(buckets["key"].copy(), counts[buckets["row"]], table.read_scalar(3))
