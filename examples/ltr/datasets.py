"""Training, validation and test queries, from LETOR files or from MovieLens."""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from difrank.data import Letor, Lists, read_letor

MAX_LABEL = 31


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--train", type=Path, help="LETOR file; without files, MovieLens is used")
    parser.add_argument("--valid", type=Path, help="LETOR file; by default a fifth of --train")
    parser.add_argument("--test", type=Path, help="LETOR file")


def load_splits(train: Path | None, valid: Path | None, test: Path | None) -> list[Letor]:
    """The three splits, with the same columns."""
    if not (train or valid or test):
        from ltr.movielens import movielens_queries  # Files need no pandas.

        rest, test_rows = hold_out(movielens_queries())
        return [*hold_out(rest), test_rows]
    if not (train and test):
        raise ValueError("pass both --train and --test, or no files at all")
    training = read(train)
    fitting, validation = (training, read(valid)) if valid else hold_out(training)
    for name, split in ("training", fitting), ("validation", validation):
        if not (split.labels > 0).any():
            raise ValueError(f"the {name} queries have no label above 0")
    splits = [fitting, validation, read(test)]
    for path, split in zip((valid, test), splits[1:], strict=True):
        if is_shifted(training.features, split.features):
            raise ValueError(f"one of {train} and {path} numbers features from 0, the other from 1")
    width = training.features.shape[1]
    return [split._replace(features=with_width(split.features, width)) for split in splits]


def read(path: Path) -> Letor:
    # Right for either numbering: a one-based file gets an empty first column.
    rows = read_letor(path, zero_based=True)
    if rows.labels.max() > MAX_LABEL:
        raise ValueError(f"{path} has the label {rows.labels.max():g}; grades end at {MAX_LABEL}")
    return rows._replace(labels=np.maximum(rows.labels, 0))


def is_shifted(first: NDArray, second: NDArray) -> bool:
    """Whether one has feature 0, and the other lacks it but ends one index later."""
    narrow, wide = sorted((first, second), key=lambda features: features.shape[1])
    return bool(
        wide.shape[1] == narrow.shape[1] + 1 and narrow[:, 0].any() and not wide[:, 0].any()
    )


def with_width(features: NDArray, width: int) -> NDArray:
    """Left-out features are zero, and nothing was learned about those that training lacks."""
    missing = width - features.shape[1]
    return np.pad(features, [(0, 0), (0, missing)]) if missing > 0 else features[:, :width]


def hold_out(rows: Letor) -> tuple[Letor, Letor]:
    """Four fifths of the queries, and the other fifth."""
    lists = Lists(rows.ids)
    if len(lists) < 2:
        raise ValueError("one query cannot be split for validation; pass --valid")
    held = (np.random.default_rng(0).permutation(len(lists)) % 5 == 0)[lists.list_of_row]
    return Letor(*(column[~held] for column in rows)), Letor(*(column[held] for column in rows))
