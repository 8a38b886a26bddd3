"""The archive format that docs/storage.md specifies. It stores plain values and knows nothing of their meaning."""

from unifiedig._archive.container import FilePath, read_archive, write_archive
from unifiedig._archive.nodes import UnsupportedFeatureError

__all__ = ["FilePath", "UnsupportedFeatureError", "read_archive", "write_archive"]
