"""Cuts each list down to its best items and the moments of the rest, and back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from difrank._arrays.top import top_k
from difrank._policy.quadrature.tail import POWERS
from difrank._policy.slates import place_slots, take_slots

# A wider gap between neighbours changes no probability above 1e-15 times the number of pairs
# across it, and would only lengthen the grid.
WIDEST_GAP = 35.0


class Condensed(NamedTuple):
    """A quantity of each item, for the head and for the tail. Lists lie on the *last* axes."""

    head: Array  # [head items, ...]
    tail: Array | None  # [powers, ...]; None when the head is the whole list


class Head(NamedTuple):
    """The best items of each list."""

    index: Array  # [..., head items]
    is_real: Array  # [head items, ...]
    gaps: Array  # [head items, ...], each item's distance below the one before it
    ratios: Array | None  # [..., items], each item's rate over the last head item's, at most 1

    def gather(self, values: Array) -> Array:
        """The head's `values`, `[head items, ...]`; 0 for an item that is never shown."""
        return jnp.where(self.is_real, jnp.moveaxis(take_slots(values, self.index), -1, 0), 0)

    def condense(self, values: Array) -> Condensed:
        """The head's `values`, and the tail's sums of `values * ratio**power`."""
        head = self.gather(values)
        if self.ratios is None:
            return Condensed(head, None)
        sums = jnp.stack([(values * self.ratios ** int(power)).sum(-1) for power in POWERS])
        # The head's ratios are all 1, unless it has a free place and there is no tail.
        return Condensed(head, jnp.where(self.is_real[-1:], sums - head.sum(0, keepdims=True), 0))

    def in_tail(self, coefficients: Array) -> Array:
        """A polynomial in the ratio, without a constant term, at every item."""
        assert self.ratios is not None
        total = jnp.zeros_like(self.ratios)
        for coefficient in coefficients[::-1]:
            total = (total + coefficient[..., None]) * self.ratios
        return total

    def scatter(self, head: Array, rest: Array) -> Array:
        """`rest`, with the head's entries replaced."""
        return place_slots(rest, self.index, jnp.moveaxis(jnp.where(self.is_real, head, 0), 0, -1))


def find_head(scores: Array, size: int) -> Head:
    """The `size` best items, or all of them when a tail would save little."""
    items = scores.shape[-1]
    size = items if items <= 1.25 * size else size
    best, index = top_k(scores, size)
    ratios = None
    if size < items:
        last = best[..., -1:]
        ratios = jnp.exp(jnp.minimum(scores - jnp.where(last == -jnp.inf, jnp.inf, last), 0))
    best = jnp.moveaxis(best, -1, 0)
    is_real = best != -jnp.inf
    gaps = jnp.minimum(jnp.concatenate([best[:1], best[:-1]]) - best, WIDEST_GAP)
    return Head(index, is_real, jax.lax.stop_gradient(jnp.where(is_real, gaps, jnp.inf)), ratios)
