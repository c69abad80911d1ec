"""Gathers, scatters and scans along the item axis. They leave the list axes free to be sharded."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from difrank._platform.scans import by_doubling
from difrank._platform.schedules import is_small_for_masks, tuned


def item_indices(like: Array) -> Array:
    """0, 1, 2, ... along the last axis of `like`."""
    indices = jax.lax.broadcasted_iota(jnp.int32, like.shape, like.ndim - 1)
    # The zeros carry over the sharding of `like`.
    return jnp.zeros_like(like, dtype=jnp.int32) + indices


def gather(values: Array, index: Array) -> Array:
    """`values[..., index]` in each row; zero where the index is past the end."""
    # An unsigned index spares the test for a negative one, which would count from the end.
    return jnp.take_along_axis(values, index.astype(jnp.uint32), -1, mode="fill", fill_value=0)


def take(values: Array, index: Array, axis: int = -1) -> Array:
    """`gather` for indices that are known to be in range, or whose result is not used."""
    return jnp.take_along_axis(values, index.astype(jnp.uint32), axis, mode="clip")


def pick(values: Array, index: Array) -> Array:
    """`take` of a few floats or integers. On an accelerator, a mask spares several kernels."""

    def of(masked: bool) -> Array:
        if not masked:
            return take(values, index)
        is_picked = item_indices(values)[..., None] == index[..., None, :].astype(jnp.int32)
        return jnp.where(is_picked, values[..., None], 0).sum(-2, values.dtype)

    return tuned(of, cpu=False, accelerator=is_small_for_masks(index.shape, values.shape[-1]))


def place(
    into: Array,
    index: Array,
    values: Array,
    combine: Callable[..., Array] = jax.lax.scatter,
    axis: int = -1,
) -> Array:
    """`into[..., index] = values` in each row; drops an index that is negative or past the end.

    `axis` is the item axis of `into` alone. The index and the values keep their slots last.
    """
    rows, items = tuple(range(values.ndim - 1)), axis % values.ndim
    lists = tuple(other for other in range(values.ndim) if other != items)
    axes = jax.lax.ScatterDimensionNumbers((), (items,), (items,), lists, rows)
    return combine(into, index[..., None], values, axes, mode="drop")


def scatter(
    values: Array,
    index: Array,
    size: int | None = None,
    combine: Callable[..., Array] = jax.lax.scatter_add,
    empty: float = 0,
) -> Array:
    """Combines the values that share an index, in each row; drops an index past `size`."""
    into = jnp.full_like(values[..., :size], empty)

    def of(masked: bool) -> Array:
        if not masked:
            return place(into, index, values, combine)
        is_placed = index[..., None] == item_indices(into)[..., None, :]
        return jnp.where(is_placed, values[..., None], 0).sum(-2, values.dtype)

    is_small = is_small_for_masks(index.shape, into.shape[-1])
    return tuned(of, cpu=False, accelerator=is_small and combine is jax.lax.scatter_add)


def running(combine: Callable[[Array, Array], Array], values: Array, offsets: Array) -> Array:
    """An inclusive scan that starts afresh wherever `offsets`, the distance into a run, is 0."""

    def widen(partial: Array, earlier: Array, reach: Array | int) -> Array:
        return jnp.where(offsets >= reach, combine(earlier, partial), partial)

    return by_doubling(widen, values)
