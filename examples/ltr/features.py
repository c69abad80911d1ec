"""Raw features, of any scale or skew, into inputs that a network can use."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from difrank.data import Letor, Lists


def prepare(train: Letor, *others: Letor) -> list[Letor]:
    """Gives every split `[rows, 2, features]`: each value among all rows, and within its query.

    Only `train` sets the scale. Features that are constant there are dropped.
    """
    varying = np.flatnonzero((train.features != train.features[:1]).any(axis=0))
    if not len(varying):
        raise ValueError("no feature varies between the training rows")
    splits = [train, *others]
    queries = [Lists(split.ids) for split in splits]
    inputs = [np.empty((len(split.ids), 2, len(varying)), np.float32) for split in splits]
    for place, column in enumerate(varying):
        reference = np.sort(train.features[:, column])
        typical = normal_scores(reference, reference)
        centre, spread = typical.mean(), max(typical.std(), 0.3)
        for split, lists, out in zip(splits, queries, inputs, strict=True):
            values = split.features[:, column]
            out[:, 0, place] = (normal_scores(values, reference) - centre) / spread
            out[:, 1, place] = within_query(values, lists)
    return [split._replace(features=out) for split, out in zip(splits, inputs, strict=True)]


def normal_scores(values: NDArray, reference: NDArray) -> NDArray:
    """The normal quantile of each value's mid-rank in a sorted reference. NaN ranks highest."""
    below, up_to = reference.searchsorted(values), reference.searchsorted(values, side="right")
    return ndtri((below + up_to + 1) / (2 * len(reference) + 2))


def within_query(values: NDArray, lists: Lists) -> NDArray:
    """Standard scores among the query's own documents, on a log scale."""

    def query_mean(column: NDArray) -> NDArray:
        return (np.bincount(lists.list_of_row, column) / lists.lengths)[lists.list_of_row]

    values = np.nan_to_num(values)
    logs = np.sign(values) * np.log1p(np.abs(values))
    centred = logs - query_mean(logs)
    return np.clip(centred / (np.sqrt(query_mean(centred**2)) + 1e-9), -4, 4)
