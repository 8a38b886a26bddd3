"""The layout of chats with images."""

from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

from unifiedig._explanation.layouts.ragged import RaggedLayout, pack_rows
from unifiedig._explanation.text_units import TextUnit
from unifiedig._ir import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageChatLayout(RaggedLayout):
    """A row has all tokens of the prompt in order. The public fields separate those of the images from the others."""

    #: The token string that stands for one patch of an image.
    image_token: str

    def to_public(self, rows: Any) -> dict[str, Any]:
        masks = list(map(self._find_image_entries, range(len(self.data))))
        return {"text": _select_entries(rows, [~mask for mask in masks]), "images": _select_entries(rows, masks)}

    def group_tokens(self, unit: TextUnit, *, has_remainder: bool) -> Self:
        """Units above the word hold only text, so the images form the remainder."""
        return super().group_tokens(unit, has_remainder=True)

    def _find_image_entries(self, row: int) -> Array:
        if self.unit in (None, "words"):
            return self.data[row] == self.image_token
        assert self.spans is not None
        return self.spans[row]["segment"] < 0


def _select_entries(rows: Any, masks: list[Array]) -> Any:
    """Apply each of `masks` to its row in `rows`, a list of lists or an object array of arrays."""
    if isinstance(rows, list):
        return [list(compress(row, mask)) for row, mask in zip(rows, masks, strict=True)]
    return pack_rows(row[mask] for row, mask in zip(rows, masks, strict=True))
