"""A CSV of labels, as people and spreadsheets save it."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from io import StringIO
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from charset_normalizer import from_bytes

from robustlit.data.classes import composed, in_order
from robustlit.data.decoding import SUFFIXES, is_image
from robustlit.data.folders import LabelledFile, file_set
from robustlit.data.imageset import ImageSet, Splits
from robustlit.data.scale import Scale
from robustlit.data.splits import split_named
from robustlit.data.storage import Folder, reading
from robustlit.errors import InputError

MAX_TABLE_BYTES = 256 * 2**20
_TITLE_ROWS = 50
# The first heading of each list that the table has is the one used.
_FILE = ("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "imagename", "image", "img")
_FILE_ID = ("imageid", "id", "name")
_LABEL = ("label", "labels", "class", "classname", "category", "target", "classid", "labelid", "y")
_SPLIT = ("split", "set", "subset", "partition")
_MISSING = re.compile(r"|-|\?|n/a|nan|null|-?inf(inity)?|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d{1,18}([.,]\d+)?([eE][-+]\d\d)?")


class _Columns(NamedTuple):
    file: int
    label: int
    split: int | None


class _Row(NamedTuple):
    line: int
    file: str
    label: str
    split: str


def open_table(path: Path, scale: Scale) -> Splits:
    """One row an image: its file, relative to the table, its label and, optionally, its split."""
    rows = list(_read_rows(path))
    if not rows:
        raise InputError(f"{path} is empty: it lists no images")
    rows = _with_plain_labels(rows, path)
    by_name = cache(partial(_images_by_name, folder := Folder(path.parent)))
    listed: dict[str, _Row] = {}
    for row in rows:
        first = listed.setdefault(_find_file(path, row, by_name), row)
        if (first.label, first.split) != (row.label, row.split):
            raise InputError(f"{path}, line {row.line}: {row.file} has another label or split on line {first.line}")
    entries = defaultdict(list)
    for file, row in listed.items():
        entries[row.split].append(LabelledFile(file, row.label))
    notes = [f"ignored {len(rows) - len(listed):,} repeated rows"] if len(rows) > len(listed) else []
    classes = in_order(row.label for row in rows)
    # Numbers in a table are labels, as in an array, unless they also name folders, which a loader may have sorted.
    in_folders = all(row.label in PurePosixPath(file).parent.parts for file, row in listed.items())
    by_value = all(name.isascii() and name.isdigit() for name in classes) and not in_folders

    def open_split(split: str) -> ImageSet:
        images = file_set(folder, entries, classes, split, notes, scale)
        images = replace(images, naming="listed") if by_value else images
        return images.with_origin(name=path.stem, path=str(path))

    return {split: partial(open_split, split) for split in entries}


def lists_images(path: Path) -> bool:
    """Whether this is a table of labelled images, and not one of class names or captions."""
    try:
        text = _read_text(path)
        _find_layout(text, path)
    except InputError:
        return False
    return any(suffix in text.lower() for suffix in SUFFIXES)


def _read_text(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        content = file.read(MAX_TABLE_BYTES + 1)
    if len(content) > MAX_TABLE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES // 2**20} MiB")
    text = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None:
        raise InputError(f"{path} is not text; save it as CSV in UTF-8")
    return str(text)


def _read_rows(path: Path) -> Iterator[_Row]:
    text = _read_text(path)
    delimiter, start, columns, header = _find_layout(text, path)
    for line, cells in _cells(text, delimiter, path):
        if line < start or not any(cells) or cells == header or (cells[0].startswith("#") and not _names_image(cells)):
            continue
        if any(cells[len(header) or max(columns.file, columns.label) + 1 :]):
            raise InputError(f"{path}, line {line} has too many cells; quote any text that holds {delimiter!r}")
        file_name, label, split = ("" if at is None or at >= len(cells) else cells[at] for at in columns)
        if not file_name or _MISSING.fullmatch(label):
            lacking = f"{file_name} has no label" if file_name else "no file is named"
            raise InputError(f"{path}, line {line}: {lacking}; fill it in or remove the row")
        if not (part := "all" if columns.split is None else split_named(split)):
            raise InputError(f"{path}, line {line}: the split {split!r} is not train, validation or test")
        yield _Row(line, file_name, " ".join(composed(label).split()), part)


def _cells(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip().strip("\ufeff\u200b\x1a\0") for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num} is not valid CSV: {error}") from None


def _find_layout(text: str, path: Path) -> tuple[str, int, _Columns, list[str]]:
    """The delimiter, the first line of data, the columns and the header. A table of two columns needs no header."""
    heads = {delimiter: list(islice(_cells(text[:65536], delimiter, path), _TITLE_ROWS)) for delimiter in ",;\t|"}
    for delimiter, head in heads.items():
        for row, (line, cells) in enumerate(head):
            headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            file, label = _column(headings, _FILE), _column(headings, _LABEL)
            if file is None and label is not None:
                file = next((at for _, below in head[row:] for at, cell in enumerate(below) if is_image(cell)), None)
            file = _column(headings, _FILE_ID) if file is None else file
            if file is not None and label is not None and file != label and not _names_image(cells):
                if headings.count(headings[label]) > 1:
                    raise InputError(f"{path}, line {line} has two columns called {cells[label]!r}")
                return delimiter, line + 1, _Columns(file, label, _column(headings, _SPLIT)), cells
    for delimiter, head in heads.items():
        line, cells = next((row for row in head if _names_image(row[1])), (0, []))
        if len(filled := [at for at, cell in enumerate(cells) if cell]) == 2:
            file, label = filled if is_image(cells[filled[0]]) else filled[::-1]
            return delimiter, line, _Columns(file, label, None), []
    raise InputError(f"{path} needs a header that names the columns 'file' and 'label' (and optionally 'split')")


def _column(headings: list[str], choices: tuple[str, ...]) -> int | None:
    return next((headings.index(choice) for choice in choices if choice in headings), None)


def _names_image(cells: list[str]) -> bool:
    return any(map(is_image, cells))


def _with_plain_labels(rows: list[_Row], path: Path) -> list[_Row]:
    """Undo a spreadsheet's ``3.0`` for 3, and refuse slips that would pass for classes of their own."""
    words = [row for row in rows if not _NUMBER.fullmatch(row.label)]
    if len(words) == 1 and len(rows) > 2:
        raise InputError(f"{path}, line {words[0].line}: {words[0].label!r} is the only label that is not a number")
    if not words:
        rows = [row._replace(label=_whole_number(row, path)) for row in rows]
    if len({row.label for row in rows}) > 1 and all(split_named(row.label) for row in rows):
        raise InputError(f"{path} gives each image's split, but no label")
    spelled: dict[str, _Row] = {}
    for row in rows:
        # "a" and "A" are different classes of letters.
        key = row.label if len(row.label) == 1 else row.label.casefold().rstrip(".")
        if (first := spelled.setdefault(key.lstrip("0"), row)).label != row.label:
            raise InputError(f"{path}, line {row.line}: {row.label!r} is spelled {first.label!r} on line {first.line}")
    return rows


def _whole_number(row: _Row, path: Path) -> str:
    if row.label.isascii() and row.label.isdigit():
        return row.label
    if re.fullmatch(r"[1-9]\d*[.,]000", row.label):
        raise InputError(f"{path}, line {row.line}: the label {row.label} may or may not be in thousands; write digits")
    value = Decimal(row.label.replace(",", "."))
    if value < 0 or value != int(value):
        raise InputError(f"{path}, line {row.line}: label {row.label} is out of range; labels are whole numbers from 0")
    return str(int(value))


def _find_file(table: Path, row: _Row, by_name: Callable[[], dict[str, list[str]]]) -> str:
    """A row's image is beside the table or, given a bare name with or without its suffix, anywhere below it."""
    name = os.path.normpath(row.file.replace("\\", "/")).replace(os.sep, "/")
    with reading(table.parent / name):
        if (table.parent / name).is_file():
            return name
    if len(found := by_name().get(composed(name).casefold(), [])) != 1:
        cause = f"could be {found[0]} or {found[1]}" if found else f"is not in {table.parent.resolve()}"
        raise InputError(f"{table}, line {row.line}: the image {row.file!r} {cause}")
    return found[0]


def _images_by_name(folder: Folder) -> dict[str, list[str]]:
    index = defaultdict(list)
    for name in filter(is_image, folder.names()):
        file = PurePosixPath(composed(name).casefold())
        for key in {str(file), str(file.with_suffix("")), file.name, file.stem}:
            index[key].append(name)
    return index
