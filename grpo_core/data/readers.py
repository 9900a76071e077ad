"""Reading records from files, folders, globs and the hub. Every record knows the line that it came from."""

import csv
import glob
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from grpo_core import progress
from grpo_core.config import Source
from grpo_core.config.paths import is_local
from grpo_core.errors import InputError, first_line
from grpo_core.text import open_text

MAX_ROW_CHARACTERS = 1 << 24
MAX_JSON_FILE_CHARACTERS = 1 << 29
MAX_DEPTH = 64

_LINES_ABOVE_HEADER = 50
_DELIMITERS = (",", "\t", ";", "|")
_SPACE = re.compile(r"\s*")


class Record(NamedTuple):
    origin: str  # FILE:LINE, or the row's number where there are no lines.
    fields: dict[str, Any]


class SpelledFloat(float):
    """A JSON number that remembers how it was written, so that an answer of 1.50 stays 1.50."""

    text: str

    def __new__(cls, text: str) -> "SpelledFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


_DECODER = json.JSONDecoder(parse_float=SpelledFloat)


def column_name(header: str) -> str:
    return re.sub(r"\s+", "_", header.strip().lower())


def read_source(source: Source, default_split: str, known_columns: Collection[str]) -> Iterator[Record]:
    """Yield the records of `source`. In a table, the header is the first line with one of `known_columns`."""
    path = Path(source.path)
    if not is_local(source.path) or (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        yield from _read_dataset(source, source.split or default_split)
        return
    if source.subset or source.split or source.revision:
        raise InputError(f"{path} is not a hub data set, so it has no subset, split or revision. Remove them.")
    for file in _files(path):
        yield from read_file(file, known_columns)


def read_file(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    reader = _READERS.get(_extension(path))
    if reader is None:
        raise InputError(f"{path} is not a kind of file that we read. Use one of {', '.join(_READERS)}.")
    try:
        for origin, fields in reader(path, known_columns):
            progress.tick()
            yield _checked(origin, fields)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}). Check the file, or save it as UTF-8.") from None


def _extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 - this one skips hidden files
    files = [file for file in found if file.is_file() and _extension(file) in _READERS]
    if not files:
        raise InputError(f"{path} holds no data file. Name files that end in {', '.join(_READERS)}.")
    return files


def _checked(origin: str, fields: Any) -> Record:
    if not isinstance(fields, dict):
        raise InputError(f'{origin}: a row must be an object with named columns, such as {{"prompt": "..."}}.')
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for child in itertools.chain.from_iterable(children) if isinstance(child, dict | list)]
        if not level:
            return Record(origin, fields)
    raise _too_deep(origin)


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin}: this row is nested more than {MAX_DEPTH} deep. Flatten it.")


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}:{number}: this line is over {MAX_ROW_CHARACTERS:,} characters. Shorten it.")
        yield line.removeprefix("\ufeff")  # Files joined with `cat` keep their byte-order marks.


def _read_json(path: Path, _: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Read JSON Lines, one array, or objects spread over several lines. The content decides, not the name."""
    with open_text(path) as file:
        start = file.read(4096).lstrip()
        file.seek(0)
        if start.startswith("[") or start.partition("\n")[0].strip() == "{":
            yield from _read_json_document(file.read(MAX_JSON_FILE_CHARACTERS + 1), path)
            return
        for number, line in enumerate(_lines(file, path), start=1):
            if line := line.strip(" \t\n\x1a\xa0"):
                value, end = _decode(line, 0, path, number)
                if line[end:].strip() not in ("", ","):
                    raise InputError(f"{path}:{number}: there is more after the object. Put one object on each line.")
                yield f"{path}:{number}", value


def _read_json_document(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    if len(text) > MAX_JSON_FILE_CHARACTERS:
        raise InputError(f"{path} is over {MAX_JSON_FILE_CHARACTERS:,} characters. Save it as JSON Lines.")
    text = text.rstrip()
    position = len(text) - len(text.lstrip())
    in_array = text[position] == "["
    position, line, counted = position + in_array, 1, 0
    while (position := _skip_space(text, position)) < len(text):
        if in_array and text[position : position + 2] == "]":
            return
        line, counted = line + text.count("\n", counted, position), position
        value, position = _decode(text, position, path, line)
        yield f"{path}:{line}", value
        position = _skip_space(text, position)
        position += text.startswith(",", position)
    if in_array:
        raise InputError(f"{path}:{line}: the file ends before its list does. Check that it was copied whole.")


def _skip_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position


def _decode(text: str, position: int, path: Path, line: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except RecursionError:
        raise _too_deep(f"{path}:{line}") from None
    except json.JSONDecodeError as error:
        line += text.count("\n", position, error.pos)
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InputError(f"{path}:{line}: this is not valid JSON ({problem}). Correct the line.") from None
    except ValueError as error:
        raise InputError(f"{path}:{line}: a number cannot be read ({error}). Put it in quotes.") from None


def _read_table(path: Path, known_columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = _lines(file, path)
        header_line, delimiter, names = _find_header(lines, path, known_columns)
        table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            origin = f"{path}:{header_line + table.line_num + 1}"
            try:
                cells = [cell.strip() for cell in next(table)]
            except StopIteration:
                return
            except csv.Error as error:
                raise InputError(f"{origin}: the quotes of this row are broken ({error}). Correct them.") from None
            if any(cell for name, cell in itertools.zip_longest(names, cells) if name is None):
                raise InputError(f"{origin}: more cells than the header has. Quote text that holds '{delimiter}'.")
            if any(cells) and list(map(column_name, cells)) != names:  # Joined files repeat their header.
                yield origin, {name: cell or None for name, cell in itertools.zip_longest(names, cells) if name}


def _find_header(lines: Iterator[str], path: Path, known_columns: Collection[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(itertools.islice(lines, _LINES_ABOVE_HEADER), start=1):
        for delimiter in _DELIMITERS:
            names = [column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if any(name in known_columns for name in names):
                if len(names) == 1 and _extension(path) == ".tsv":
                    delimiter = "\t"
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{path}:{number}: two columns are called '{repeated[0]}'. Rename one.")
                return number, delimiter, names
    raise InputError(f"{path} has no header that we recognise. Name a column one of: {', '.join(known_columns)}.")


def _read_parquet(path: Path, _: Collection[str]) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield f"{path} row {number}", fields
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({first_line(error)}). Write it again.") from None


def _read_dataset(source: Source, split: str) -> Iterator[Record]:
    import datasets

    progress.phase("download", source.path)
    try:
        if is_local(source.path):
            saved = datasets.load_from_disk(source.path)
            rows = saved[split] if isinstance(saved, datasets.DatasetDict) else saved
        else:
            rows = datasets.load_dataset(source.path, source.subset, split=split, revision=source.revision)
    except Exception as error:
        raise InputError(
            f"The data set '{source.path}' (split {split}) is no file here and cannot be loaded as a data set: "
            f"{' '.join(str(error).split())[:500]} Check its path, subset and split."
        ) from None
    progress.phase("read")
    for number, fields in enumerate(rows, start=1):
        progress.tick()
        yield _checked(f"{source.path} {split} row {number}", fields)


_READERS: dict[str, Callable[[Path, Collection[str]], Iterator[tuple[str, Any]]]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
}
