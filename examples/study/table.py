"""Reads a CSV, TSV or Parquet file, and its columns as numbers, labels or times."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import NDArray

from study.log import InputError

# By default one empty cell turns integers into floats, which merges 64-bit ids.
EXACT_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
NAMELESS = re.compile(r"\s*|Unnamed: \d+|__index_level_\d+__")  # Also as pandas saves its index.
WORDS = {"true": 1, "yes": 1, "t": 1, "y": 1, "false": 0, "no": 0, "f": 0, "n": 0}


def canonical(name: str) -> str:
    """Columns are matched whatever their letter case and surrounding spaces."""
    return name.strip().lower()


def read_table(path: Path, required: Sequence[str], text: Sequence[str] = ()) -> pd.DataFrame:
    """The file under canonical column names, less its empty rows and nameless columns.

    The index counts data rows from 1. Columns in `text` are not parsed, so that ids stay exact.
    """
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        table = pyarrow.parquet.read_table(path) if is_parquet else _read_text(path, required, text)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8 CSV, or .parquet") from None
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    table = table.select(
        [i for i, name in enumerate(table.column_names) if not NAMELESS.fullmatch(name)]
    )
    names = [canonical(name) for name in table.column_names]
    if repeated := pd.Index(names)[pd.Index(names).duplicated()].tolist():
        raise InputError(f"{path} has more than one column named {repeated[0]!r}")
    if missing := [name for name in required if name not in names]:
        raise InputError(f"{path} has no column {missing[0]!r}; its columns are {', '.join(names)}")
    frame = table.rename_columns(names).to_pandas(
        types_mapper=EXACT_INTEGERS.get,
        ignore_metadata=True,
        date_as_object=False,
        split_blocks=True,
        self_destruct=True,
    )
    pa.default_memory_pool().release_unused()
    frame.index += 1
    is_filled = frame.notna().any(axis=1)
    if not is_filled.any():
        raise InputError(f"{path} has no data rows")
    return frame if is_filled.all() else frame[is_filled]


def _read_text(path: Path, required: Sequence[str], text: Sequence[str]) -> pa.Table:
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
        headers = [
            (number, separator, next(csv.reader([line], delimiter=separator)))
            for number, line in enumerate(itertools.islice(file, 20))
            for separator in ",;\t|"
        ]
    if not headers:
        raise InputError(f"{path} is empty")
    # The header is the first line that names most of the columns asked for.
    number, separator, names = max(
        headers, key=lambda h: (len(set(map(canonical, h[2])) & set(required)), len(h[2]))
    )
    return pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(skip_rows=number),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(" \t,;") else "skip",
        ),
        pyarrow.csv.ConvertOptions(
            column_types={name: pa.string() for name in names if canonical(name) in text},
            strings_can_be_null=True,
        ),
    )


def refuse(column: pd.Series, is_bad: NDArray | pd.Series, expected: str) -> None:
    """Stops at the first bad cell, if there is one."""
    if is_bad.any():
        row = column.index[np.argmax(is_bad)]
        found = "is empty" if pd.isna(column[row]) else f"has {str(column[row])!r}"
        raise InputError(f"column {column.name!r} {found} in data row {row}; expected {expected}")


def trimmed(column: pd.Series) -> pd.Series:
    """Numbers and times as they are, and all else as text without surrounding spaces."""
    if column.dtype.kind in "biufM":
        return column
    try:
        text = column.astype("string[pyarrow]").str.strip()
    except (UnicodeError, pa.ArrowInvalid):
        raise InputError(f"column {column.name!r} is not UTF-8 text; save it as UTF-8") from None
    return text.mask(text.eq("").fillna(False))


def as_numbers(column: pd.Series) -> NDArray:
    """Floats, with NaN for a cell that is no number. True is 1, and "0,5" is a half."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    cells, distinct = pd.factorize(trimmed(column))
    text = pd.Series(distinct, dtype="string[pyarrow]").str.lower()
    commas = text[text.str.contains(",")]
    # "1,234" may be a thousand or a fraction, unless other cells settle it.
    is_decimal = not commas.str.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3})+").all()
    if is_decimal and not text.str.contains(".", regex=False).any():
        text = text.str.replace(",", ".")
    text = text.mask(text.isin(WORDS), text.map(WORDS).astype("string"))
    text = text.where(text.str.fullmatch(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)"))
    return np.append(text.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan), np.nan)[
        cells
    ]


def is_empty(column: pd.Series) -> NDArray:
    return trimmed(column).isna().to_numpy()


def as_labels(column: pd.Series) -> NDArray:
    """1, 0, or NaN for an empty cell."""
    labels = as_numbers(column)
    refuse(column, ~np.isin(labels, (0, 1)) & ~is_empty(column), "0 or 1, or True or False")
    return labels.astype(np.float32)


def as_times(column: pd.Series) -> NDArray:
    """Numbers in the order of time. Only ISO dates are read, since 01/02/2024 is ambiguous."""
    expected = "a number, or a time such as 2024-01-31 09:30:00"
    refuse(column, is_empty(column), expected)
    if column.dtype.kind != "M":
        numbers = as_numbers(column)
        if np.isfinite(numbers[0]):
            refuse(column, ~np.isfinite(numbers), expected)
            return numbers
    times = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    refuse(column, times.isna(), expected)
    return times.astype("int64").to_numpy()
