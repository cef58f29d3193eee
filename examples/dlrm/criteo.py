"""Reads Criteo's click logs: Kaggle's form, with commas and a header, or the native one, with tabs.

A file may be compressed, as its name says. Categories are hexadecimal numbers or words.
"""

import csv
import hashlib
import itertools
import lzma
import math
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import fsspec

COUNTS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]
COLUMNS = ["Label", *COUNTS, *CATEGORIES]
# A table takes any 64-bit key. Numbers stand for themselves, and words get keys below this.
MISSING = -1

SEPARATORS = "\t,;|"
# What blank lines and a spreadsheet's empty rows consist of.
PADDING = SEPARATORS + ' "'
# What spreadsheets, databases and data frames write for an empty field.
GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"}
LABEL = re.compile(r"[+-]?[01](\.0*)?([eE][+-]?0+)?")
# In many countries' spreadsheets, that is a count of thousands.
AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}\.(?!000)\d{3}")
HEXADECIMAL = re.compile(r"(0x)?0*[0-7]?[0-9a-f]{1,15}", re.IGNORECASE)
# What a spreadsheet makes of a category such as 12e45678.
ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+")
MAX_TITLES = 50

Line = tuple[int, str]


class Row(NamedTuple):
    label: int
    counts: list[float]
    keys: list[int]


class Layout(NamedTuple):
    separator: str
    # In lower case.
    header: list[str] | None
    # The column of each of COLUMNS.
    places: list[int]


def rows(path: Path) -> Iterator[Row]:
    """The file's samples. A `ValueError` gives the file, the line and the cause."""
    lines = _lines(path)
    layout, first = _start(path, lines)
    labels = set()
    for number, line in itertools.chain([first], lines):
        try:
            if (row := _row(line, layout)) is None:
                continue
            labels.add(row.label)
            if {0, -1} <= labels:
                raise ValueError("the labels have both 0 and -1: use 0 and 1, or -1 and +1")
        except ValueError as error:
            raise ValueError(f"{path}:{number}: {error}") from None
        yield row._replace(label=max(row.label, 0))
    if not labels:
        raise ValueError(f"{path} has no samples")


def _lines(path: Path) -> Iterator[Line]:
    """The numbered lines that are neither blank nor comments."""
    if path.suffix.lower() in (".zip", ".tgz") or ".tar" in path.suffixes:
        raise ValueError(f"{path} is an archive of files: unpack it, and name the one to read")
    not_text = "is not UTF-8 text: save it as UTF-8, or end its name in .gz, .bz2 or .xz if packed"
    files = fsspec.filesystem("file")
    with files.open(str(path), "rt", compression="infer", encoding="utf-8") as file:
        try:
            for number, text in enumerate(file, 1):
                if "\0" in text:
                    raise ValueError(f"{path} {not_text}")
                # Files that were joined have a byte-order mark at the start of each.
                line = text.lstrip("\ufeff").rstrip("\n\x1a")
                is_comment = line.lstrip().startswith("#") and not _is_content(line, SEPARATORS)
                if line.strip(PADDING) and not is_comment:
                    yield number, line
        except UnicodeDecodeError:
            raise ValueError(f"{path} {not_text}") from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path} is cut short or damaged: {error}") from None


def _start(path: Path, lines: Iterator[Line]) -> tuple[Layout, Line]:
    """Reads up to the header or the first sample, and returns that with the layout it shows.

    Any title may stand above a header. Without one, a line is a title only if it reads as words,
    because anything else may be a damaged sample.
    """
    separators, titles = SEPARATORS, []
    for number, line in itertools.islice(lines, MAX_TITLES + 1):
        if declared := re.fullmatch(rf"[ \"]*sep=(.?)[{PADDING}]*", line, re.IGNORECASE):
            separators += declared[1]
        elif not _is_content(line, separators):
            titles.append((number, line))
        else:
            try:
                layout = _layout(line, separators)
            except ValueError as error:
                raise ValueError(f"{path}:{number}: {error}") from None
            for place, title in titles:
                if layout.header is None and not _is_prose(title, layout.separator):
                    remedy = "If the line is a title, start it with #"
                    raise ValueError(f"{path}:{place}: {_not_a_sample(title)}. {remedy}")
            return layout, (number, line)
    if titles:
        raise ValueError(f"{path}:{titles[0][0]}: {_not_a_sample(titles[0][1])}")
    raise ValueError(f"{path} has no samples")


def _not_a_sample(line: str) -> str:
    if re.match(r"\s*\S+\s+\d+:\S", line):
        return "this is LIBSVM's form, which has no fields: use Criteo's, or train with `ctr`"
    return f"{line[:40]!r} is neither a header nor {len(COLUMNS)} fields between tabs or commas"


def _cells(line: str, separator: str) -> list[str]:
    cells = line.split(separator)
    # The module raises an error of its own for a longer field.
    if '"' in line and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _split(line: str, separators: str) -> tuple[str, list[str]]:
    """The separator that gives the most cells, and those."""
    return max(((it, _cells(line, it)) for it in separators), key=lambda pair: len(pair[1]))


def _is_header(cells: list[str]) -> bool:
    # A title may have a word such as "label", and a category may be called "c1".
    return sum(cell.capitalize() in ("Label", *COUNTS) for cell in cells) >= 3


def _is_content(line: str, separators: str) -> bool:
    """Whether a line is meant as a header or a sample. A title may be padded with empty cells."""
    _, cells = _split(line, separators)
    has_label = LABEL.fullmatch(cells[0]) is not None or cells[0].lower() in GAPS - {""}
    is_long = len(cells) > 1 + len(COUNTS)
    return _is_header(cells) or sum(map(bool, cells)) > len(COUNTS) or (is_long and has_label)


def _is_prose(line: str, separator: str) -> bool:
    filled = list(filter(None, _cells(line, separator)))
    words = " ".join(filled).split()
    alphabetic = sum(word.strip("()[].,:;!?'").isalpha() for word in words)
    return len(filled) == 1 and alphabetic >= 2 and not LABEL.fullmatch(words[0])


def _layout(line: str, separators: str) -> Layout:
    separator, cells = _split(line, separators)
    if not _is_header(cells):
        return Layout(separator, None, list(range(len(COLUMNS))))
    header = [cell.lower() for cell in cells]
    for name in COLUMNS:
        if name.lower() not in header:
            raise ValueError(f"the header has no column {name}")
        if header.count(name.lower()) > 1:
            raise ValueError(f"the header has the column {name} more than once")
    return Layout(separator, header, [header.index(name.lower()) for name in COLUMNS])


def _row(line: str, layout: Layout) -> Row | None:
    """None for the header, which files that were joined have more than once."""
    cells = _cells(line, layout.separator)
    expected = len(layout.header or COLUMNS)
    if len(cells) != expected and line.count('"') % 2:
        raise ValueError("a quote is not closed on this line")
    if len(cells) != expected and (layout.header or not _differs_in_trailing_tabs(cells)):
        raise ValueError(f"expected {expected} fields, found {len(cells)}")
    cells += [""] * (expected - len(cells))
    label, *fields = (cells[place] for place in layout.places)
    if not LABEL.fullmatch(label):
        if [cell.lower() for cell in cells] == layout.header:
            return None
        raise ValueError(f"the label must be 0 or 1, or -1 or +1, not {label!r}")
    counts = list(map(_count, COUNTS, fields))
    return Row(int(float(label)), counts, list(map(_key, CATEGORIES, fields[len(COUNTS) :])))


def _differs_in_trailing_tabs(cells: list[str]) -> bool:
    """Whether a native line has spare empty cells at its end, or lacks empty categories there.

    A line that is cut in one of Criteo's categories, which all have 8 digits, does not pass.
    """
    if len(cells) > len(COLUMNS):
        return not any(cells[len(COLUMNS) :])
    lengths = [len(cell) for cell in cells[1 + len(COUNTS) :]]
    while lengths[-1:] == [0]:
        lengths.pop()
    return lengths[-1:] == [8] or not set(lengths[:-1]) <= {0, 8}


def _count(name: str, cell: str) -> float:
    if cell.lower() in GAPS:
        return math.nan
    if AMBIGUOUS.fullmatch(cell):
        raise ValueError(f"{name} is {cell!r}: write counts whole, with no thousands separator")
    try:
        count = float(cell)
    except ValueError:
        count = math.nan
    if not math.isfinite(count):
        raise ValueError(f"{name} must be empty or a number, not {cell!r}")
    return count


def _key(name: str, cell: str) -> int:
    if HEXADECIMAL.fullmatch(cell):
        return int(cell, 16)
    if cell.lower() in GAPS:
        return MISSING
    if ROUNDED.fullmatch(cell):
        remedy = "import the column as text"
        raise ValueError(f"{name} is {cell!r}, a category that a spreadsheet has rounded: {remedy}")
    digest = hashlib.blake2b(unicodedata.normalize("NFC", cell).encode(), digest_size=8).digest()
    return MISSING - 1 - (int.from_bytes(digest, "little") >> 2)
