"""Finds columns that give a task away, such as the watch time of a click."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from study.log import InputError

MAX_AUC = 0.94
MAX_ROWS = 300_000
MIN_OUTCOMES = 10


def refuse_leaks(
    columns: Mapping[str, NDArray],
    tasks: Mapping[str, NDArray],
    lists: NDArray,
    keep: Collection[str],
) -> None:
    """Stops at columns that predict a task too well alone. Integer columns are categories."""
    suspects = []
    for name, values in columns.items():
        if name in keep:
            continue
        # A number may give away the order within lists while it varies far more between them.
        views = [values, _within_lists(values, lists)] if values.dtype.kind == "f" else [values]
        for task, labels in tasks.items():
            auc = max(auc_alone(view, labels) for view in views)
            if auc > MAX_AUC:
                suspects.append(f"column {name!r} nearly determines {task!r} (AUC {auc:.3f}).")
    if suspects:
        advice = "If a column is known before ranking, pass --keep COLUMN; if not, --drop COLUMN."
        raise InputError("\n".join([*suspects, advice]))


def _within_lists(values: NDArray, lists: NDArray) -> NDArray:
    finite = np.where(np.isfinite(values), values, np.nan)
    return values - pd.Series(finite).groupby(lists).transform("mean").to_numpy()


def auc_alone(values: NDArray, labels: NDArray) -> float:
    """How well one column, blanks included, separates the labels of rows it was not fitted on.

    Half the rows give a rate for each category or quantile, and those rates rank the other half.
    """
    rng = np.random.default_rng(0)
    known = np.flatnonzero(np.isfinite(labels))
    rows = rng.choice(known, min(len(known), MAX_ROWS), replace=False)
    values, labels = values[rows], labels[rows].astype(float)
    positives, negatives = labels.sum(), (1 - labels).sum()
    if min(positives, negatives) < MIN_OUTCOMES:
        return 0.5
    if values.dtype.kind == "f":
        quantiles = min(len(rows) ** 0.5 // 2, 100)
        values = np.nan_to_num(pd.Series(values).rank(pct=True) * quantiles // 1, nan=-1)
    groups, half = np.unique(values, return_inverse=True)[1], np.arange(len(rows)) % 2
    excess, count = np.zeros((2, groups.max() + 1, 2))
    np.add.at(excess, (groups, half), labels - labels.mean())
    np.add.at(count, (groups, half), 1)
    ranks = pd.Series((excess / (count + 1))[groups, 1 - half]).rank().to_numpy()
    return float((ranks @ labels - positives * (positives + 1) / 2) / (positives * negatives))
