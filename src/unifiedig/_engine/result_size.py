"""Reject a result that cannot fit in memory."""

from unifiedig._ir.memory import require_memory


def check_result_size(values_per_output: int, output_count: int) -> None:
    """Raise `MemoryError` unless ``values_per_output * output_count`` float64 values fit in memory."""
    hint = "Pass target='predicted' or a class to keep one output, or explain" if output_count > 1 else "Explain"
    require_memory(values_per_output * output_count, f"{hint} fewer rows at a time.")
