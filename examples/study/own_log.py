"""Anyone's log as a study: which columns mean what, how it is split, and what may be a feature."""

import argparse
import collections
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from study.features import MAX_ONE_HOT, History, codes, one_hot, stack
from study.leaks import refuse_leaks
from study.log import TEST, TRAIN, InputError, Log, of_list, split
from study.table import as_labels, as_numbers, as_times, is_empty, read_table, refuse, trimmed

MAX_COLUMNS = 2000
DIGITS = "[0-9]+([.,' \u00a0\u202f][0-9]{3})*([.,][0-9]+)?(e.?[0-9]+)?"
NUMBER_LIKE = f"[-\u2212+$€£¥( ]*{DIGITS}[-%$€£) ]*"
ID_NAME = re.compile(r"(.*[\W_]|user|item|movie|video|product|doc|ad|author|query|session)?u?id")


def load(path: Path, options: argparse.Namespace) -> Log:
    ids = [name for name in (options.list, options.user) if name]
    roles = [*ids, *options.task, *(name for name in (options.time, options.propensity) if name)]
    named = [*options.features, *options.categorical, *options.keep, *options.drop]
    table = read_table(path, [*roles, *named], text=[*ids, *options.categorical])
    names = _feature_names(table, roles, options)

    notes = []
    if not options.propensity and (unlabelled := is_empty(table[options.task[0]])).any():
        notes.append(f"Left out {unlabelled.sum():,} rows with no {options.task[0]}.")
        table = table[~unlabelled]
    labels = np.stack([_task(table[task]) for task in options.task], axis=1)
    lists, users = _lists_and_users(table, options)
    if options.user and lists.max() >= trimmed(table[options.list]).nunique():
        notes.append(f"Some ids recur, so a list is one {options.list} of one {options.user}.")
    if options.time:
        times = as_times(table[options.time])
        parts = split(of_list(np.maximum, times, lists))
        notes.append(f"Split by {options.time}.")
    else:
        rng = np.random.default_rng(0)
        parts = split(rng.permutation(users.max() + 1)[users])
        # Features need some order of events, so the lists of each part come in a random one.
        times = rng.random(lists.max() + 1)[lists] + parts
        notes.append(f"Split at random by {options.user or options.list}, as --time was not given.")
    propensities = _propensities(table[options.propensity], labels) if options.propensity else None

    history = History(times, of_list(np.minimum, times, lists))
    outcomes = np.where((parts != TEST)[:, None], labels, np.nan)
    columns, kinds = _interpret_all(table, names, options)
    del table
    refuse_leaks(columns, dict(zip(options.task, outcomes.T, strict=True)), lists, options.keep)
    features = stack(_features(columns, outcomes, history, parts == TRAIN), parts == TRAIN)
    return Log(
        title=path.name,
        tasks=options.task,
        features=features,
        labels=labels,
        lists=lists,
        users=users,
        parts=parts,
        notes=[*notes, *kinds],
        propensities=propensities,
        unit="users" if options.user else "lists",
    )


def _feature_names(table: pd.DataFrame, roles: list[str], options: argparse.Namespace) -> list[str]:
    for name in options.features:
        if name in roles and name != options.user:
            raise InputError(f"{name!r} has another role, so it cannot be among --features")
    names = options.features or [name for name in table.columns if name not in roles]
    names = sorted(set(names) - set(options.drop))
    if not 0 < len(names) <= MAX_COLUMNS:
        raise InputError(
            f"{len(names):,} columns are left as features; expected 1 to {MAX_COLUMNS}"
        )
    return names


def _task(column: pd.Series) -> NDArray:
    labels = as_labels(column)
    for outcome in (1, 0):
        if outcome not in labels:
            raise InputError(f"task {column.name!r} is never {outcome}; empty cells are unknown")
    return labels


def _lists_and_users(table: pd.DataFrame, options: argparse.Namespace) -> tuple[NDArray, NDArray]:
    def numbered(name: str) -> NDArray:
        text = trimmed(table[name])
        refuse(table[name], text.isna(), "an id")
        return codes(text)

    lists = numbered(options.list)
    if not options.user:
        return lists, lists
    users = numbered(options.user)
    # Ids such as "session 1" often start again for each user.
    return codes(users, lists), users


def _propensities(column: pd.Series, labels: NDArray) -> NDArray:
    values, is_needed = as_numbers(column), np.isfinite(labels).any(axis=1)
    refuse(column, is_needed & ~((values > 0) & (values <= 1)), "a probability above 0, at most 1")
    return np.where(is_needed, values, 1)


def _features(
    columns: dict[str, NDArray], outcomes: NDArray, history: History, train: NDArray
) -> Iterator[NDArray]:
    """Empties `columns` as it goes, to save memory."""
    means = np.nansum(outcomes[train], axis=0) / np.isfinite(outcomes[train]).sum(axis=0).clip(1)
    for values in map(columns.pop, list(columns)):
        if values.dtype.kind == "f":
            yield values
            continue
        yield from one_hot(values, train)
        if values.max() >= MAX_ONE_HOT:
            yield from history.rates(values, outcomes, means)


def _interpret_all(
    table: pd.DataFrame, names: list[str], options: argparse.Namespace
) -> tuple[dict[str, NDArray], list[str]]:
    """The usable columns, which leave `table`, and a line for each kind of column."""
    columns, kinds = {}, collections.defaultdict(list)
    for name in names:
        kind, values = _interpret(table.pop(name), name in [*options.categorical, options.user])
        kinds[kind].append(name)
        if values is not None:
            columns[name] = values
    return columns, [f"{kind}: {', '.join(members)}." for kind, members in kinds.items()]


def _interpret(column: pd.Series, is_category: bool) -> tuple[str, NDArray | None]:
    """What kind of column it is, and its floats or its integer codes if it is of use."""
    if column.dtype.kind == "M" and not is_category:
        return "Not used, being times", None
    empty = is_empty(column)
    if empty.all():
        return "Not used, being empty", None
    if not is_category and not ID_NAME.fullmatch(str(column.name)):
        numbers = as_numbers(column)
        is_text = np.isnan(numbers) & ~empty
        if not is_text.any():
            return "Numeric features", numbers
        _refuse_damaged_numbers(column, is_text)
    category = codes(trimmed(column))
    if category.max() + 1 == len(column):
        return "Not used, being different in every row", None
    return "Categorical features", category


def _refuse_damaged_numbers(column: pd.Series, is_text: NDArray) -> None:
    """As categories, prices such as "$1,200" or numbers with a stray "?" would lose their order."""
    distinct = trimmed(column).dropna().drop_duplicates()
    looks_numeric = distinct.str.fullmatch(NUMBER_LIKE)
    if len(distinct) > 2 * MAX_ONE_HOT and looks_numeric.mean() > 0.9:
        refuse(column, is_text, "a plain number like the others, or --categorical COLUMN")
