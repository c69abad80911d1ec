"""The largest entries of each list, without sorting it or gathering its shards."""

import jax
import jax.numpy as jnp
from jax import Array

from difrank._arrays.sharding import may_be_partitioned

_MOST_PASSES = 512


def top_k(values: Array, k: int) -> tuple[Array, Array]:
    """The `k` largest values along the last axis, largest first, and their distinct indices.

    Not differentiable: gather with the indices where a gradient is needed.
    """
    values = jax.lax.stop_gradient(values)
    if may_be_partitioned(values):
        # XLA all-gathers the operand of `lax.top_k`, even along the list axes.
        if k <= _MOST_PASSES and 4 * k <= values.shape[-1]:
            return _by_passes(values, k)
        index = jnp.argsort(values, axis=-1, descending=True)[..., :k].astype(jnp.int32)
        return jnp.take_along_axis(values, index, axis=-1), index
    # XLA turns `top_k` back into a full sort when it sees the result sliced. One barrier around
    # both results would crash its compiler inside `shard_map`.
    best, index = jax.lax.top_k(values, k)
    return jax.lax.optimization_barrier(best), jax.lax.optimization_barrier(index)


def _by_passes(values: Array, k: int) -> tuple[Array, Array]:
    """One pass for each rank, in which shards exchange one candidate for each list."""
    position = jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    ordered = jnp.where(jnp.isnan(values), jnp.inf, values)

    def next_largest(last: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        last_value, last_index = last
        is_left = (ordered < last_value) | ((ordered == last_value) & (position > last_index))
        value = jnp.where(is_left, ordered, -jnp.inf).max(-1, keepdims=True)
        is_next = is_left & (ordered == value)
        index = jnp.where(is_next, position, values.shape[-1]).min(-1, keepdims=True)
        return (value, index), index[..., 0]

    corner = values[..., :1]
    start = jnp.full_like(corner, jnp.inf), jnp.full_like(corner, -1, jnp.int32)
    index = jnp.moveaxis(jax.lax.scan(next_largest, start, length=k)[1], 0, -1)
    return jnp.take_along_axis(values, index, axis=-1), index
