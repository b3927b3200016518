"""Reading the YAML that users type, and writing files that are whole or absent."""

from robustlit.files.reading import parse_yaml, read_yaml, shipped
from robustlit.files.writing import Manifest, blaming, is_foreign, replacing, write_text

__all__ = ["Manifest", "blaming", "is_foreign", "parse_yaml", "read_yaml", "replacing", "shipped", "write_text"]
