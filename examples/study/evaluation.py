"""How often the task happens among the top items of held-out lists, and how good p(task) is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import difrank
from difrank.data import Lists
from study.log import TEST, InputError, Log

MIN_LISTS = 5


class HeldOut:
    """The validation or test lists of a log. Scores and logits are `[runs, len(rows)]`."""

    def __init__(self, log: Log, part: int, topn: int) -> None:
        self.rows, self.topn = np.flatnonzero(log.parts == part), topn
        self.labels = np.nan_to_num(log.labels[self.rows, 0])
        self.weights = log.weights()[self.rows, 0]
        lists = Lists(log.lists[self.rows])
        # Every ranker shows all of a list that fits in the top, so such lists tell nothing.
        self.judged = np.flatnonzero(lists.lengths[lists.list_of_row] > topn)
        count = (lists.lengths > topn).sum()
        if count < MIN_LISTS or len(np.unique(self.labels[self.weights > 0])) < 2:
            name = "test" if part == TEST else "validation"
            raise InputError(
                f"too few lists to conclude anything: {count} {name} lists are longer than --topn "
                f"{topn}, and {int(self.labels.sum())} of {len(self.rows)} rows have {log.tasks[0]}"
            )
        self.batches = list(Lists(log.lists[self.rows[self.judged]]).batches(2**14))
        firsts = np.concatenate([batch.rows[batch.where[:, 0], 0] for batch in self.batches])
        self.users = log.users[self.rows[self.judged[firsts]]]

    def rates(self, scores: NDArray) -> NDArray:
        """`[runs, lists]`, each list's rate among its top items.

        With propensities the overall rate is a ratio of weighted sums. Each list then gets that
        ratio plus its first-order effect on it, so that means and intervals work as before.
        """
        hits = self._mean_of_top(scores, self.weights * self.labels)
        if (self.weights == 1).all():
            return hits
        mass = self._mean_of_top(scores, self.weights)
        mean_mass = mass.mean(axis=1, keepdims=True)
        rate = hits.mean(axis=1, keepdims=True) / mean_mass
        return rate + (hits - rate * mass) / mean_mass

    def positives(self) -> int:
        """How many positive outcomes the rates rest on; uneven weights count as fewer."""
        hits = (self.weights * self.labels)[self.judged].astype(float)
        return round(hits.sum() ** 2 / (hits**2).sum()) if hits.any() else 0

    def fit(self, logits: NDArray) -> NDArray:
        """`[2, runs]`: the normalized cross-entropy and the calibration ratio, over all rows."""
        return np.array(_fit(logits, self.labels, self.weights), float)

    def _mean_of_top(self, scores: NDArray, values: NDArray) -> NDArray:
        scores, values = scores.T[self.judged], values[self.judged]
        sums = [
            np.asarray(_sum_of_top(b.pad(scores), b.pad(values), b.where, self.topn))[b.where[:, 0]]
            for b in self.batches
        ]
        return np.concatenate(sums, dtype=float).T / self.topn


@functools.partial(jax.jit, static_argnames="topn")
def _sum_of_top(scores: Array, values: Array, where: Array, topn: int) -> Array:
    """DCG with neither gain nor discount. Tied scores share their places, whatever their order."""
    plain = {"gain_fn": jnp.positive, "discount_fn": jnp.ones_like, "reduce_fn": None}
    metric = functools.partial(difrank.dcg_metric, labels=values, where=where, topn=topn, **plain)
    return jax.vmap(metric, in_axes=-1, out_axes=-1)(scores)


@jax.jit
def _fit(logits: Array, labels: Array, weights: Array) -> list[Array]:
    metrics = (difrank.normalized_cross_entropy_metric, difrank.calibration_ratio_metric)
    return [
        jax.vmap(functools.partial(metric, labels=labels, weights=weights))(logits)
        for metric in metrics
    ]
