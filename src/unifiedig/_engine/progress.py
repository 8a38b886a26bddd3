"""The progress bar of a long call."""

import sys
from time import monotonic
from typing import Any, Self

from unifiedig._ir.progress import BLOCK_PROGRESS

_DELAY_SECONDS = 2.0
_BAR_FORMAT = "Explaining: {percentage:3.0f}%|{bar}| {n:.0f}/{total} rows [{elapsed}<{remaining}]"


class Progress:
    """Counts completed rows, including fractions. By default the bar appears after a delay, and only interactively."""

    def __init__(self, total: int, show: bool | None) -> None:
        self._total = total
        # Decided before tqdm is imported, since the import allocates several megabytes.
        self._show = _is_interactive() if show is None else show
        self._completed_rows = 0.0
        self._show_time = monotonic() + (0 if show else _DELAY_SECONDS)
        self._bar: Any = None

    def __enter__(self) -> Self:
        self._context_token = BLOCK_PROGRESS.set(self._display_rows)
        self.advance(0)
        return self

    def __exit__(self, *_: object) -> None:
        BLOCK_PROGRESS.reset(self._context_token)
        if self._bar is not None:
            self._bar.close()

    def advance(self, rows: float) -> None:
        self._completed_rows = min(self._completed_rows + rows, self._total)  # The sum of fractions may round up.
        self._display_rows(0)

    def _display_rows(self, block_rows: float) -> None:
        """Show the completed rows plus `block_rows`, the work done on the current block."""
        row_count = min(self._completed_rows + block_rows, self._total)
        if self._bar is not None:
            self._bar.update(row_count - self._bar.n)
        elif self._show and row_count < self._total and monotonic() >= self._show_time:
            from tqdm import tqdm

            self._bar = tqdm(total=self._total, initial=row_count, bar_format=_BAR_FORMAT)


def _is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook."""
    stream = sys.stderr
    return type(stream).__module__.startswith("ipykernel") or (hasattr(stream, "isatty") and stream.isatty())
