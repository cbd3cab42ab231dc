"""The rows of a table of labels, as spreadsheets save it."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from advjax.core.errors import InputError
from advjax.data.csv_columns import ROLE_HEADINGS, assign_roles, bare_heading, is_header
from advjax.data.selection import check_file_count
from advjax.data.wording import GIB

MAX_TABLE_BYTES = GIB
MAX_ROW_CHARACTERS = 10_000_000
MAX_ROWS_ABOVE_HEADER = 100
_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    file: str
    label: str
    label_name: str = ""
    target: str = ""
    target_name: str = ""
    split: str = ""


def read_table(path: Path) -> tuple[list[str], list[Row]]:
    """The header, and the rows below it."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"The table is past the limit of {MAX_TABLE_BYTES // GIB} GiB; divide it.")
    delimiter, first, header = _find_header(path)
    headings = enumerate(map(bare_heading, header))
    indices = {heading: index for index, heading in headings if heading in ROLE_HEADINGS}
    lines: list[int] = []
    columns: dict[str, list[str]] = {heading: [] for heading in indices}
    for line, cells in _lines(path, delimiter, strict=True):
        if line <= first or not any(cells) or cells == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"Line {line} has more cells than the header. Put quotes around any cell that "
                f"holds {delimiter!r}."
            )
        for heading, index in indices.items():
            columns[heading].append(cells[index] if index < len(cells) else "")
        lines.append(line)
        check_file_count(len(lines))
    if not lines:
        raise InputError("The table has no rows below its header; list at least one image.")
    roles, rows = assign_roles(header, columns), []
    for index, line in enumerate(lines):
        row = {role: columns[heading][index] for role, heading in roles.items()}
        if any("\N{REPLACEMENT CHARACTER}" in cell for cell in row.values()):
            raise InputError(f"Line {line} is not UTF-8 text; save the table as CSV UTF-8.")
        rows.append(Row(line, **row))
    return header, rows


def _find_header(path: Path) -> tuple[str, int, list[str]]:
    for delimiter in _DELIMITERS:
        for line, cells in itertools.islice(_lines(path, delimiter), MAX_ROWS_ABOVE_HEADER + 1):
            if is_header(cells):
                return delimiter, line, cells
    raise InputError(
        'No row names a "file" column and a "label" column. Add such a header, and save the table '
        "as CSV UTF-8."
    )


def _lines(path: Path, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    line, row_length = 1, 0

    def read_lines(file: IO[str]) -> Iterator[str]:
        nonlocal row_length
        while text := file.readline(MAX_ROW_CHARACTERS + 1):
            if (row_length := row_length + len(text)) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"The row on line {line} exceeds the limit of {MAX_ROW_CHARACTERS:,} "
                    "characters. Check its quotes, or remove unused columns."
                )
            yield text

    # Bytes that are not UTF-8 do no harm in a column that is not used.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        texts = read_lines(file)
        reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for cells in reader:
                # The apostrophe is what keeps a spreadsheet from running a cell.
                yield line, [re.sub(r"^'(?=[=+\-@\s])", "", cell.strip()).strip() for cell in cells]
                line, row_length = reader.line_num + 1, 0
        except csv.Error as error:
            if strict:
                raise InputError(f"Line {line} is not CSV ({error}); check its quotes.") from None
