"""The result of a call: the public `Explanation`, the record behind it, and its layouts."""

from unifiedig._explanation.layouts import create_layout
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._explanation.result import Explanation, concat, load_explanation, unwrap_explanation, wrap_record

__all__ = [
    "Explanation",
    "ExplanationRecord",
    "concat",
    "create_layout",
    "load_explanation",
    "unwrap_explanation",
    "wrap_record",
]
