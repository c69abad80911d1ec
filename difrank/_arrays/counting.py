"""Counts the items ahead of each item. Every rank in the library comes from this count."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from difrank._arrays.indexing import gather
from difrank._arrays.pairs import sum_over_partners

# XLA's CPU sort is so slow that comparing all pairs wins up to this many items.
MAX_ITEMS_TO_COMPARE = 256
# Peeling off one leader costs about as much as comparing with this many partners.
PARTNERS_PER_PEEL = 8
MAX_LEADERS_TO_PEEL = 32


def descending_key(values: Array, mask: Array) -> Array:
    """Integers that rise as floats fall, then NaN, then masked slots. Integers sort faster."""
    dtype = jnp.int64 if values.dtype == jnp.float64 else jnp.int32
    last = jnp.iinfo(dtype).max
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), dtype)
    key = jnp.where(bits < 0, bits & last, -bits)
    return jnp.where(mask, jnp.where(jnp.isnan(values), last - 1, key), last)


@functools.partial(jax.jit, static_argnames="limit")
def count_ahead(keys: Sequence[Array], limit: int | None = None) -> Array:
    """How many items of the row have smaller integer keys, compared in dictionary order.

    A count of `limit` or more may come back as any number from `limit` up to the true one.
    """
    items = keys[0].shape[-1]
    few = min(MAX_LEADERS_TO_PEEL, items // PARTNERS_PER_PEEL)
    if len(keys) == 1 and limit is not None and limit <= few:
        return _peel_leaders(keys[0], limit)
    if items <= MAX_ITEMS_TO_COMPARE:
        return sum_over_partners(lambda own, other: _precedes(other, own).astype("int32"), keys)
    return _search_sorted(keys)


def _precedes(first: Sequence[Array], second: Sequence[Array]) -> Array:
    if len(first) == 1:
        return first[0] < second[0]
    return (first[0] < second[0]) | ((first[0] == second[0]) & _precedes(first[1:], second[1:]))


def _peel_leaders(key: Array, rounds: int) -> Array:
    """Takes off one group of tied leaders a round. `lax.top_k` would gather a sharded batch."""

    def peel(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        ahead, leader = state
        behind = key > leader
        taken = key.shape[-1] - behind.sum(-1, keepdims=True, dtype=jnp.int32)
        runner_up = jnp.where(behind, key, jnp.iinfo(key.dtype).max).min(-1, keepdims=True)
        return jnp.where(behind, taken, ahead), runner_up

    start = jnp.zeros_like(key, dtype=jnp.int32), key.min(-1, keepdims=True)
    return jax.lax.fori_loop(0, rounds, peel, start)[0]


def _search_sorted(keys: Sequence[Array]) -> Array:
    """Sorting the keys alone and bisecting is much faster than an argsort and its inverse."""
    in_order = jax.lax.sort(tuple(keys), num_keys=len(keys), is_stable=False)
    last = keys[0].shape[-1] - 1

    def bisect(ahead: Array, stride: Array) -> tuple[Array, None]:
        probe = [gather(key, jnp.minimum(ahead + stride - 1, last)) for key in in_order]
        return jnp.where(_precedes(probe, keys), ahead + stride, ahead), None

    strides = 1 << jnp.arange(last.bit_length(), dtype=jnp.int32)
    return jax.lax.scan(bisect, jnp.zeros_like(keys[0], dtype=jnp.int32), strides, reverse=True)[0]
