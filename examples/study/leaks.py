"""Finds columns that give a task away, such as the watch time of a click."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MAX_AUC = 0.94
MAX_ROWS = 300_000
MIN_OUTCOMES = 10


def auc_alone(values: NDArray, labels: NDArray, *, is_category: bool) -> float:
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
    if not is_category:
        quantiles = min(len(rows) ** 0.5 // 2, 100)
        values = np.nan_to_num(pd.Series(values).rank(pct=True) * quantiles // 1, nan=-1)
    groups, half = np.unique(values, return_inverse=True)[1], np.arange(len(rows)) % 2
    excess, count = np.zeros((2, groups.max() + 1, 2))
    np.add.at(excess, (groups, half), labels - labels.mean())
    np.add.at(count, (groups, half), 1)
    ranks = pd.Series((excess / (count + 1))[groups, 1 - half]).rank().to_numpy()
    return float((ranks @ labels - positives * (positives + 1) / 2) / (positives * negatives))
