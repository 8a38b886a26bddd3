"""How a solver reports progress within one block, where a block may take minutes."""

from collections.abc import Callable
from contextvars import ContextVar

#: Takes the work done on the current block, in rows. It is set only on the thread that called the explainer.
BLOCK_PROGRESS: ContextVar[Callable[[float], None]] = ContextVar("block_progress", default=lambda rows: None)
