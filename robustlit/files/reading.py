"""Reading the YAML that users type."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError

from robustlit.errors import InputError

MAX_YAML_BYTES = 256 * 1024
MAX_YAML_VALUES = 100_000
MAX_YAML_DEPTH = 16


def shipped(folder: str = "") -> Path:
    """The recipes' folder, or one inside it. The wheel has it in the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return (package / "configs" if (package / "configs").is_dir() else package.parent / "configs") / folder


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_YAML_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_YAML_BYTES // 1024} KiB")
    tree = parse_yaml(content, source=str(path))
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold lines of the form 'key: value'")
    return tree


def parse_yaml(content: str | bytes, *, source: str) -> Any:
    """Parse YAML 1.2, in which ``off`` and ``no`` stay words, ``010`` is ten and a repeated key is an error."""
    parser = YAML(typ="safe", pure=True)
    parser.max_depth = MAX_YAML_DEPTH
    try:
        tree = parser.load(content)
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{source}, line {mark.line + 1}" if mark else source
        if isinstance(error, MaxDepthExceededError):
            raise InputError(f"{where} is nested deeper than the limit of {MAX_YAML_DEPTH} levels") from error
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        if isinstance(content, bytes) and "\N{NO-BREAK SPACE}".encode() in content:
            problem += "; the file has no-break spaces, which YAML does not take for spaces"
        raise InputError(f"{where} is not valid YAML: {problem}") from error
    _refuse_runaway_aliases(tree, source)
    return tree


def _refuse_runaway_aliases(tree: Any, source: str) -> None:
    level, seen = [tree], 0
    for _ in range(MAX_YAML_DEPTH + 1):
        branches = [
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        ]
        seen += sum(map(len, branches))
        if seen > MAX_YAML_VALUES:
            raise InputError(f"{source} expands to more than the limit of {MAX_YAML_VALUES:,} values")
        if not (level := [child for branch in branches for child in branch]):
            return
    raise InputError(f"{source} is nested deeper than the limit of {MAX_YAML_DEPTH} levels")
