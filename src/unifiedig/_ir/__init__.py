"""The records and interfaces that the layers exchange."""

from unifiedig._ir.adapter import Adapter, AdapterContext, TranslatedModel
from unifiedig._ir.arrays import (
    EPS32,
    EPS64,
    TINY,
    Array,
    Column,
    Matrix,
    Table,
    compute_even_chunk_size,
    iter_chunks,
    to_dense,
)
from unifiedig._ir.errors import ColumnError, RejectedModelError, UnsupportedModelError, format_names
from unifiedig._ir.function import (
    Differentiable,
    Function,
    Jumps,
    OpaqueFunction,
    Pullback,
    StepFunction,
    Ties,
    as_differentiable,
)
from unifiedig._ir.model import Encoding, Points, Preprocess, TableModel, Verifier
from unifiedig._ir.options import Options
from unifiedig._ir.outputs import Outputs
from unifiedig._ir.paths import MIDPOINT, TIME_STEPS, Paths
from unifiedig._ir.public_call import PublicCall
from unifiedig._ir.request import AssembledResult, Batch, Bindable, BoundModel, CallArguments, Request, ResultChunk
from unifiedig._ir.solver import Estimate, Solver

__all__ = [
    "EPS32",
    "EPS64",
    "MIDPOINT",
    "TIME_STEPS",
    "TINY",
    "Adapter",
    "AdapterContext",
    "Array",
    "AssembledResult",
    "Batch",
    "Bindable",
    "BoundModel",
    "CallArguments",
    "Column",
    "ColumnError",
    "Differentiable",
    "Encoding",
    "Estimate",
    "Function",
    "Jumps",
    "Matrix",
    "OpaqueFunction",
    "Options",
    "Outputs",
    "Paths",
    "Points",
    "Preprocess",
    "PublicCall",
    "Pullback",
    "RejectedModelError",
    "Request",
    "ResultChunk",
    "Solver",
    "StepFunction",
    "Table",
    "TableModel",
    "Ties",
    "TranslatedModel",
    "UnsupportedModelError",
    "Verifier",
    "as_differentiable",
    "compute_even_chunk_size",
    "format_names",
    "iter_chunks",
    "to_dense",
]  # fmt: skip
