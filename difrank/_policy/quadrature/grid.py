"""Where the integral's nodes lie. Each list has its own grid, whatever else is in the batch.

Arrivals at a steady rate are evenly spread in the square root of time, and items far apart in
score are evenly spread in its logarithm. Time is therefore `scale * sinh(y)**2`, which is the one
early and the other late, and the nodes are nearly even in y.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Resolution(NamedTuple):
    """How fine and how long the grid is, and how many items are treated one by one."""

    root_step: float  # between early nodes, in the square root of the expected arrivals
    log_step: float  # between late nodes, in widths of the sharpest arrival
    deviations: float  # of the last arrival's time, before the grid ends
    head_per_rank: float


STANDARD = Resolution(root_step=0.53, log_step=1.12, deviations=3.5, head_per_rank=1.6)
FINE = Resolution(root_step=0.4, log_step=0.8, deviations=6.0, head_per_rank=3.2)

_SHARPNESS_FLOOR = 2.8  # A lone arrival's skewed density needs a finer step than its width says.
_LAST_WAITS = 12.0  # Added to the end, for an arrival time with an exponential tail.


def _bessel_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Offsets from whole steps, and weights, of Ogata's rule at the zeros of Bessel's J0.

    The integrand is odd in y, where the plain trapezoid rule would converge slowly.
    """
    angles = (np.arange(8 * size)[:, None] + 0.5) * np.pi / (8 * size)
    zeros = np.pi * (np.arange(size) + 0.75)
    for _ in range(5):  # Newton's method, with J0 and J1 from Bessel's integrals
        phase = zeros * np.sin(angles)
        j0, j1 = np.cos(phase).mean(0), np.cos(angles - phase).mean(0)
        zeros += j0 / j1
    return zeros / np.pi - np.arange(size), 2 / (np.pi * zeros * j1**2)


_OFFSETS, _WEIGHTS = _bessel_rule(48)


class Grid(NamedTuple):
    """Every field is shaped like the list axes."""

    log_scale: Array
    step: Array
    size: Array  # how many nodes the list needs
    log_end: Array
    shift: Array | None  # a random fraction of a step, in place of the Bessel offsets

    def nodes(self, numbers: Array) -> tuple[Array, Array]:
        """The log-time and weight of one node of each list; the weight is 0 past its end."""
        log_scale, step, size, _, offset = self
        weight = jnp.ones_like(step)
        if offset is None:
            offset, weight = (
                jnp.take(table.astype(step.dtype), numbers, mode="clip")
                for table in (_OFFSETS, _WEIGHTS)
            )
        y = step * (jnp.minimum(numbers, size - 1).astype(step.dtype) + offset)
        rise = -jnp.expm1(-2 * y)
        log_time = log_scale + 2 * (y + jnp.log(rise / 2))
        return log_time, jnp.where(numbers < size, 2 * step * weight * (2 - rise) / rise, 0)


def _accumulate(factors: Array, start: Array, reverse: bool = False) -> Array:
    """The running values of `total = 1 + factor * total`."""

    def step(total: Array, factor: Array) -> tuple[Array, Array]:
        return (total := 1 + factor * total), total

    return jax.lax.scan(step, start, factors, reverse=reverse)[1]


def make_grid(
    gaps: Array,
    log_rates: Array,
    tail_rate: Array,
    ranks: int,
    resolution: Resolution,
    random: tuple[Array, int] | None,
) -> Grid:
    """A grid that covers the first `ranks` arrivals.

    Args:
        gaps: `[head items, ...]`, infinite for an item that is never shown.
        log_rates: `[head items, ...]`, in descending order.
        tail_rate: The tail's total rate over that of the last head item.
        ranks: The number of ranks that carry weight.
        resolution: How fine a grid to make.
        random: A key and a number of nodes, for a shifted grid of fixed size.
    """
    # The waits are longest if the items arrive best first. Each stage is measured in its own
    # units, because the rates can span more than a float's range.
    decay = jnp.exp(-gaps)
    next_decay = jnp.concatenate([decay[1:], jnp.ones_like(decay[:1])])
    rate_left = _accumulate(next_decay, tail_rate, reverse=True)[:ranks]
    log_waits = -(log_rates[:ranks] + jnp.log(rate_left))
    earlier = decay[:ranks] * rate_left / jnp.concatenate([rate_left[:1], rate_left[:-1]])
    factors = jnp.stack([earlier, earlier**2], axis=1)
    mean, variance = jnp.moveaxis(_accumulate(factors, jnp.zeros_like(factors[0])), 1, 0)

    ends = log_waits + jnp.log(mean + resolution.deviations * jnp.sqrt(variance) + _LAST_WAITS)
    first_wait = jnp.where(jnp.isfinite(log_waits[0]), log_waits[0], 0)
    log_end = jnp.maximum(jnp.where(jnp.isfinite(ends), ends, -jnp.inf).max(0), first_wait)
    sharpness = (mean**2 / variance).max(0) + _SHARPNESS_FLOOR
    step = resolution.log_step / 2 / jnp.sqrt(sharpness)
    log_scale = first_wait + 2 * jnp.log(resolution.root_step / step)
    half = (log_end - log_scale) / 2
    end = jnp.where(half > 10, half + np.log(2).item(), jnp.arcsinh(jnp.exp(jnp.minimum(half, 10))))
    if random is None:
        size = jnp.nan_to_num(jnp.ceil(end / step - 0.75), nan=1).astype(jnp.int32)
        return Grid(log_scale, step, jnp.maximum(size, 1), log_end, None)
    key, nodes = random
    shift = 1 - jax.random.uniform(key, step.shape, step.dtype)  # never 0, where time begins
    return Grid(log_scale, end / nodes, jnp.full_like(step, nodes, jnp.int32), log_end, shift)
