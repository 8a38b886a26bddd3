"""The HTML representation of an `Explanation` in a notebook."""

from html import escape

import numpy as np

from unifiedig._explanation.per_token import sum_output_tokens
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._explanation.summaries import find_top_features

_MAX_ROWS = 5
_MAX_FEATURES = 5
_MAX_OUTPUTS = 3
_SCALE_DESCRIPTIONS = {
    "prediction": "the prediction",
    "margin": "the margin (the score before any link, such as log-odds)",
    "centered_score": "each class's score minus the mean score of all classes",
    "probability": "the probability",
    "log_probability": "the log-probability",
    "loss": "the loss",
    "unknown": "an output of unknown scale",
}


def render_html(record: ExplanationRecord) -> str:
    """Render a caption and a table of the top features of the first rows."""
    preview = record.take_rows(np.arange(min(record.row_count, _MAX_ROWS)))
    if preview.is_per_token:
        preview = sum_output_tokens(preview)

    top = find_top_features(preview, _MAX_FEATURES, "size")
    index_columns = ["rank"]
    if "output" in top:
        top = top[top["output"].isin(preview.output_names[:_MAX_OUTPUTS])]
        index_columns = ["output", "rank"]
    table = top.set_index(index_columns, append=True).to_html(float_format="{:.4g}".format, escape=True)

    subject = _SCALE_DESCRIPTIONS.get(record.output_scale, record.output_scale)
    if len(preview.output_names) == 1 and preview.output_names[0] != record.output_scale:
        subject += f" for {preview.output_names[0]}"
    caption = (
        f"Attributions of {subject}, relative to the background. The top features of {preview.row_count} of "
        f"{record.row_count} rows; {record.method}."
    )
    return f"<p>{escape(caption)}</p>\n{table}"
