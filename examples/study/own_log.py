"""Anyone's log as a study: which columns mean what, how it is split, and what may be a feature."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from study import leaks
from study.features import MAX_ONE_HOT, History, codes, one_hot, stack
from study.log import TEST, TRAIN, InputError, Log, of_list, split
from study.table import as_labels, as_numbers, as_text, as_times, is_empty, read_table, refuse

MAX_COLUMNS = 2000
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
    columns = _features(table, names, outcomes, history, parts == TRAIN, options, notes)
    return Log(
        title=path.name,
        tasks=options.task,
        features=stack(columns, parts == TRAIN),
        labels=labels,
        lists=lists,
        users=users,
        parts=parts,
        notes=notes,
        propensities=propensities,
        unit="users" if options.user else "lists",
    )


def _feature_names(table: pd.DataFrame, roles: list[str], options: argparse.Namespace) -> list[str]:
    for name in options.features:
        if name in roles and name != options.user:
            raise InputError(
                f"{name!r} is the list, a task, the time or the propensity: no feature"
            )
    names = options.features or [name for name in table.columns if name not in roles]
    names = [name for name in dict.fromkeys(names) if name not in options.drop]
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
        text = as_text(table[name])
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
    table: pd.DataFrame,
    names: list[str],
    outcomes: NDArray,
    history: History,
    train: NDArray,
    options: argparse.Namespace,
    notes: list[str],
) -> Iterator[NDArray]:
    """Takes columns out of `table` one by one, to save memory, and adds what it did to `notes`."""
    used: dict[str, list[str]] = {}
    suspects = []
    means = np.nansum(outcomes[train], axis=0) / np.isfinite(outcomes[train]).sum(axis=0).clip(1)
    for name in names:
        kind, values = _interpret(table.pop(name), name in [*options.categorical, options.user])
        used.setdefault(kind, []).append(name)
        if values is None:
            continue
        is_category = values.dtype.kind == "i"
        for task, labels in zip(options.task, outcomes.T, strict=True):
            auc = leaks.auc_alone(values, labels, is_category=is_category)
            if auc > leaks.MAX_AUC and name not in options.keep:
                suspects.append(f"column {name!r} nearly determines {task!r} (AUC {auc:.3f}).")
        if is_category:
            yield from one_hot(values, train)
            if values.max() >= MAX_ONE_HOT:
                yield from history.rates(values, outcomes, means)
        else:
            yield values
    if suspects:
        advice = "If a column is known before ranking, pass --keep COLUMN; if not, --drop COLUMN."
        raise InputError("\n".join([*suspects, advice]))
    notes += [f"{kind}: {', '.join(columns)}." for kind, columns in sorted(used.items())]


def _interpret(column: pd.Series, is_category: bool) -> tuple[str, NDArray | None]:
    """What kind of column it is, and its floats or its integer codes if it is of use."""
    if pd.api.types.is_datetime64_any_dtype(column) and not is_category:
        return "Not used, being times", None
    empty = is_empty(column)
    if not is_category and not ID_NAME.fullmatch(str(column.name)):
        numbers = as_numbers(column)
        is_text = np.isnan(numbers) & ~empty
        if not is_text.any():
            return "Numeric features", numbers
        _refuse_damaged_numbers(column, is_text)
    category = codes(as_text(column))
    if category.max() + 1 == len(column):
        return "Not used, being different in every row", None
    return "Categorical features", category


def _refuse_damaged_numbers(column: pd.Series, is_text: NDArray) -> None:
    """As categories, prices such as "$1,200" or numbers with a stray "?" would lose their order."""
    distinct = as_text(column).dropna().drop_duplicates()
    looks_numeric = distinct.str.fullmatch(r"[^\pL\d]*\d[\d.,' \x{a0}\x{202f}]*(e.?\d+)?[^\pL\d]*")
    if len(distinct) > 2 * MAX_ONE_HOT and looks_numeric.mean() > 0.9:
        refuse(column, is_text, "a plain number like the others, or --categorical COLUMN")
