"""Which of a user's files stand behind a function or a network, so that an edit to them is noticed."""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec, source_from_cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_INSTALLED = {"site-packages", "dist-packages"}
_EVER_CHANGING = ("/dev", "/proc", "/sys")
_SYSTEM = ("/etc", "/lib", "/run", "/usr", "/var/cache", "/var/lib", "/System", "/Windows", sys.prefix, sys.base_prefix)
_CACHE_VARIABLES = ("HF_HOME", "MPLCONFIGDIR", "TORCH_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")
_LIBRARIES = {"lightning", "robustlit", "timm", "torch", "torchmetrics", "torchvision"}
_watchers: list["UserCode"] = []


@dataclass
class UserCode:
    """A module of the user's, as it was when it was imported."""

    folder: Path
    sources: dict[Path, str]
    """The hashes of its file, and of every file of the user's that it can import."""
    opened: dict[Path, str] = field(default_factory=dict)
    """The hashes of the user's other files that it has read, such as settings and initial weights."""
    _read: set[str] = field(default_factory=set)
    _written: set[str] = field(default_factory=set)

    @classmethod
    def at(cls, location: str) -> "UserCode":
        """``location`` is a file's full path or a module's name. Nothing is run."""
        if location.endswith(".py"):
            return cls(Path(location).parent, _with_imports([Path(location)]))
        # A package that the user names is theirs even if it is installed.
        package = location.partition(".")[0]
        own = set() if package in _LIBRARIES else {package}
        return cls(Path.cwd(), _with_imports(_find(location, own), own))

    @property
    def digest(self) -> str:
        """The same wherever the files are kept, and whatever their comments and layout."""
        return hashlib.sha256(repr(list(self.sources.values())).encode()).hexdigest()

    def is_edited(self) -> bool:
        return any(_hash(file) != known for file, known in (self.sources | self.opened).items())

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Note the files that the block reads, which also shows the imports that no statement spells out."""
        _listen()
        _watchers.append(self)
        # Python takes compiled code for current after an edit that keeps a file's size and its time, to the second.
        compiling, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = compiling
            _watchers.pop()
        read = set(map(_source_of, self._read)) - set(map(_source_of, self._written))
        if unseen := list(filter(self._counts, read - self.sources.keys() - self.opened.keys())):
            self.opened = _with_imports(unseen) | self.opened

    def _counts(self, file: Path) -> bool:
        """Settings and weights may be kept anywhere. What changes by itself is hidden, a cache or the system's."""
        if any(map(file.is_relative_to, _EVER_CHANGING)):
            return False
        places = [file.relative_to(home) for home in (self.folder, Path.cwd()) if file.is_relative_to(home)]
        caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        if not any(file.is_relative_to(Path(folder).resolve()) for folder in (*_SYSTEM, *caches)):
            places.append(file)
        shown = any(not any(part.startswith(".") for part in place.parts) for place in places)
        return (shown or file.suffix == ".py") and _is_users(file) and file.is_file()


def digest_of_definitions(things: Iterable[object]) -> str | None:
    """A hash of the user's files that define these classes and functions; None if one was typed at a prompt."""
    modules = {sys.modules.get(getattr(thing, "__module__", "")) for thing in things}
    if any(module is None or not (module.__spec__ or hasattr(module, "__file__")) for module in modules):
        return None
    files = {Path(file).resolve() for module in modules if (file := getattr(module, "__file__", None))}
    return UserCode(Path.cwd(), _with_imports(sorted(filter(_is_users, files)))).digest


@cache
def digest_of_robustlit() -> str:
    """The version number does not tell one commit from the next."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))).hexdigest()


def _with_imports(roots: Iterable[Path], own: Iterable[str] = ()) -> dict[Path, str]:
    """An import inside a function counts too, since it may run only when the work is well under way."""
    hashes: dict[Path, str] = {}
    waiting = list(roots)
    while waiting:
        if (file := waiting.pop(0)) not in hashes:
            hashes[file] = _hash(file)
            waiting += _imported_by(file, set(own))
    return hashes


def _imported_by(file: Path, own: set[str]) -> Iterator[Path]:
    tree = _parsed(file)
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Import():
                for alias in node.names:
                    yield from _find(alias.name, own)
            case ast.ImportFrom():
                for alias in node.names:
                    name = ".".join(filter(None, (node.module, alias.name)))
                    yield from _below(file.parents[: node.level][-1:], name) if node.level else _find(name, own)
            case ast.Call(args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    yield from _find(name, own)


def _find(name: str, own: set[str]) -> list[Path]:
    """The user's files that importing a dotted name runs."""
    package, _, rest = name.partition(".")
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    files = [Path(spec.origin)] if spec.origin and spec.has_location else []
    files += _below(map(Path, spec.submodule_search_locations or ()), rest)
    return [file for file in map(Path.resolve, files) if package in own or _is_users(file)]


def _below(folders: Iterable[Path], name: str) -> Iterator[Path]:
    for folder in folders:
        for part in filter(None, name.split(".")):
            files = (folder / "__init__.py", folder / f"{part}.py", folder / part / "__init__.py")
            yield from filter(Path.is_file, files)
            folder /= part


def _is_users(file: Path) -> bool:
    return _INSTALLED.isdisjoint(file.parts) and not any(map(file.is_relative_to, (_STANDARD_LIBRARY, _PACKAGE)))


def _parsed(file: Path) -> ast.Module | None:
    with suppress(OSError, SyntaxError, ValueError):  # importing it will say what is wrong
        return ast.parse(file.read_bytes()) if file.suffix == ".py" else None
    return None


def _hash(file: Path) -> str:
    if tree := _parsed(file):
        return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()
    with suppress(OSError), file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
    return ""


def _source_of(opened: str) -> Path:
    with suppress(ValueError):
        opened = source_from_cache(opened) if opened.endswith(".pyc") else opened
    return Path(opened).resolve()


@cache
def _listen() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if _watchers and event == "open" and not isinstance(arguments[0], int):
            file, _, flags = arguments
            noted = _watchers[-1]._written if flags & (os.O_WRONLY | os.O_RDWR) else _watchers[-1]._read
            noted.add(os.fsdecode(file))

    sys.addaudithook(note)
