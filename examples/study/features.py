"""Numbers, categories and earlier outcomes, turned into features that have not seen the future."""

from collections.abc import Iterable, Iterator

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import ArrayLike, NDArray

from study.log import InputError

PRIOR_ROWS = 10  # A key's rate is pulled towards the overall one as if by so many average rows.
MAX_ONE_HOT = 16
MAX_VALUES = 2**31


def codes(*columns: ArrayLike) -> NDArray:
    """Numbers each combination of values from 0, in order of appearance. Blank is a value too."""
    result = pd.factorize(pd.Series(columns[0]), use_na_sentinel=False)[0]
    for column in map(codes, columns[1:]):
        result = codes(result * (column.max() + 1) + column)
    return result


def one_hot(category: NDArray, rows: NDArray) -> Iterator[NDArray]:
    """An indicator for each of the commonest codes among `rows`, such as those to train on."""
    counts = np.bincount(category[rows])
    for code in np.argsort(-counts, kind="stable")[:MAX_ONE_HOT]:
        if counts[code] >= counts.sum() / 200:
            yield category == code


class History:
    """What was known about a key, such as an item or a user, before a row's list began.

    Args:
        times: `[rows]`, when each row's outcome became known.
        asked: `[rows]`, when each row's list began. Only strictly earlier outcomes count, so a
            row never sees its own, nor any other of its list.
    """

    def __init__(self, times: NDArray, asked: NDArray) -> None:
        moments, self.times = np.unique(times, return_inverse=True)
        self.asked = np.searchsorted(moments, asked)
        self.span = len(moments) + 1

    def totals(self, keys: NDArray, values: Iterable[NDArray]) -> Iterator[NDArray]:
        """For each `[rows]` column of values, its sum over the earlier rows of each row's key."""
        events = keys * self.span + self.times
        order = np.argsort(events)
        events, origins = events[order], keys[order] * self.span
        first, last = np.empty((2, len(keys)), np.intp)
        first[order] = np.searchsorted(events, origins)
        last[order] = np.searchsorted(events, origins + self.asked[order])
        for column in values:
            running = np.concatenate([[0], np.cumsum(column[order], dtype=float)])
            yield running[last] - running[first]

    def rates(self, keys: NDArray, outcomes: NDArray, means: NDArray) -> Iterator[NDArray]:
        """How far each of the key's mean `outcomes` lay above `means`, then how often it was seen.

        `outcomes` is `[rows, outcomes]`, with NaN where a row must not count.
        """
        columns = (
            column
            for outcome, mean in zip(outcomes.T, means, strict=True)
            for column in (np.nan_to_num(outcome - mean), np.isfinite(outcome))
        )
        totals = self.totals(keys, columns)
        for _ in means:
            excess, count = next(totals), next(totals)
            yield excess / (count + PRIOR_ROWS)
        yield np.log1p(count)


def stack(columns: Iterable[NDArray], train: NDArray) -> Array:
    """`[rows, features]`, scaled by the `train` rows. Blanks get an indicator; constants go."""
    scaled: list[NDArray] = []
    for column in columns:
        known = np.isfinite(column)
        for values in (column,) if known.all() else (np.where(known, column, np.nan), known):
            scaled.extend(_scale(values.astype(float), train))
        if len(scaled) * len(train) > MAX_VALUES:
            raise InputError(f"more than {MAX_VALUES:,} feature values; choose fewer --features")
    if not scaled:
        raise InputError("no feature varies among the training rows")
    matrix = np.stack(scaled, axis=1)
    scaled.clear()
    return jax.device_put(matrix)


def _scale(values: NDArray, train: NDArray) -> Iterator[NDArray]:
    """Linear around the median and logarithmic far from it, so that raw counts and prices work."""
    sample = values[train & np.isfinite(values)]
    if len(sample) and np.ptp(sample):
        centre = np.median(sample)
        spread = 1.5 * np.median(np.abs(sample[sample != centre] - centre))
        yield np.nan_to_num(np.arcsinh((values - centre) / spread), nan=0).astype(np.float16)
