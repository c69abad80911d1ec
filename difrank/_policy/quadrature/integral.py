"""Exposure, and its derivative along one direction, summed over the grid."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from difrank._policy.quadrature import counts, tail
from difrank._policy.quadrature.grid import Grid, Resolution, make_grid
from difrank._policy.quadrature.head import Condensed, find_head

_LOG_CERTAIN = 4.4  # Past this log-hazard an item has arrived, to within 1e-35.
_LOG_COVERED = 2.7  # An item that reaches this one has all but 4e-7 of its density on the grid.
# A lane is one node of one list. A CPU wants its arrays in cache, an accelerator few launches.
CPU_LANES, ACCELERATOR_LANES = 1024, 1 << 18


class Result(NamedTuple):
    """What one pass over the grid yields; the compiler drops what a caller does not use."""

    exposure: Array  # [..., items]
    value: Array  # [...], the sum of exposure * direction
    derivative: Array  # [..., items], of exposure along the direction, and of value by the scores


def lanes_per_step() -> int:
    """The schedule: how much of the grid one step of the loop takes."""
    return CPU_LANES if jax.default_backend() == "cpu" else ACCELERATOR_LANES


def _integrand(
    state: Condensed, weights: Array, log_times: Array, last_log_rate: Array
) -> tuple[Array, Condensed]:
    """Each head item's density, and the density of exposure, at log-times `[..., nodes]`."""

    def to_lanes(values: Array) -> Array:
        return values.reshape(len(values), -1)

    def from_lanes(values: Array) -> Array:
        return values.reshape(len(values), *log_times.shape)

    def hazards_at(log_rates: Array) -> Array:
        return jnp.exp(jnp.minimum(to_lanes(log_rates[..., None] + log_times[None]), _LOG_CERTAIN))

    hazards = hazards_at(state.head)
    waiting = jnp.exp(-hazards)
    density = hazards * waiting
    factors = jax.lax.optimization_barrier(jnp.stack([waiting, -jnp.expm1(-hazards)]))
    form = jnp.broadcast_to(weights[:, None], (len(weights), log_times.size))
    if state.tail is None:
        weight_met, _ = counts.leave_one_out(factors, form)
        return from_lanes(density), Condensed(from_lanes(density * weight_met), None)

    proxy_hazards = tail.RATIOS.astype(weights.dtype)[:, None] * hazards_at(last_log_rate)
    proxy_counts = jnp.broadcast_to(state.tail[..., None], (len(state.tail), *log_times.shape))
    powers = tail.odds_powers(proxy_hazards, len(weights))
    tail_polynomial = tail.polynomial(proxy_hazards, to_lanes(proxy_counts), powers)
    form = counts.pull_back(form, tail_polynomial, len(weights))
    weight_met, head_polynomial = counts.leave_one_out(factors, form)
    # Leaving a proxy out divides by its factor, a geometric series in its odds.
    series = (powers * counts.pull_back(form, head_polynomial, len(weights))[:, None]).sum(0)
    return from_lanes(density), Condensed(
        from_lanes(density * weight_met), from_lanes(proxy_hazards * series)
    )


def _sum_over_grid(
    integrand: Callable[[Array], tuple[Array, Condensed]], grid: Grid, zero: Condensed, block: int
) -> tuple[Array, Condensed]:
    def add_block(step: Array, totals: tuple[Array, Condensed]) -> tuple[Array, Condensed]:
        log_times, weights = grid.nodes(step * block + jnp.arange(block, dtype=jnp.int32))
        return jax.tree.map(
            lambda total, values: total + (values * weights[None]).sum(-1),
            totals,
            integrand(log_times),
        )

    steps = (grid.size.max(initial=0) + block - 1) // block
    return jax.lax.fori_loop(jnp.zeros_like(steps), steps, add_block, (zero.head, zero))


def integrate(
    scores: Array,
    weights: Array,
    direction: Array | None,
    resolution: Resolution,
    random: tuple[Array, int] | None = None,
) -> Result:
    """Integrates exposure, and differentiates it along `direction` if there is one.

    Exposure is the gradient of a potential, so its Jacobian is symmetric: the derivative along the
    rewards is also the gradient of the expected reward.
    """
    head = find_head(scores, resolution.head_per_rank * len(weights) + 2)
    log_rates = -jnp.cumsum(head.gaps, axis=0)
    moments = head.condense(jnp.ones_like(scores))
    tail_rate = jnp.zeros_like(log_rates[0]) if moments.tail is None else moments.tail[0]
    grid = make_grid(head.gaps, log_rates, tail_rate, len(weights), resolution, random)
    usual_nodes = random[1] if random else math.ceil(4 + 2 * math.sqrt(len(weights)))
    steps = math.ceil(usual_nodes / max(1, lanes_per_step() // max(1, grid.size.size)))

    def exposure_of(state: Condensed) -> Condensed:
        if state.tail is not None:
            state = state._replace(tail=tail.transform(tail.TO_COEFFICIENTS.T, state.tail))
        integrand = functools.partial(_integrand, state, weights, last_log_rate=log_rates[-1:])
        zero = jax.tree.map(jnp.zeros_like, state)
        mass, (exposure, proxies) = _sum_over_grid(
            integrand, grid, zero, math.ceil(usual_nodes / steps)
        )
        if random is None:
            # A density that lies wholly on the grid sums to 1. Dividing by its computed sum makes
            # the exposure of an item whose rank is certain exact, and its derivative zero.
            exposure /= jnp.where(log_rates + grid.log_end[None] > _LOG_COVERED, mass, 1)
        return Condensed(
            exposure, None if proxies is None else tail.transform(tail.TO_COEFFICIENTS, proxies)
        )

    if direction is None:
        direction = jnp.zeros_like(scores)
    # A constant direction changes nothing, and only adds error.
    real = moments.head.sum(0)
    centre = head.gather(direction).sum(0) / jnp.maximum(real, 1)
    direction = direction - centre[..., None]
    along = head.condense(direction)

    def times_power(values: Array | None) -> Array | None:  # d ratio^p / ds = p ratio^p
        if values is None:
            return None
        return values * tail.POWERS.astype(values.dtype).reshape(-1, *[1] * (values.ndim - 1))

    exposure, change = jax.jvp(
        exposure_of,
        (Condensed(log_rates, moments.tail),),
        (Condensed(along.head, times_power(along.tail)),),
    )
    parts = jax.tree.map(
        lambda e, a, m: (e * (a + centre[None] * m)).sum(0), exposure, along, moments
    )
    rest = rest_change = jnp.zeros_like(scores)
    if exposure.tail is not None:
        rest = head.in_tail(exposure.tail)
        rest_change = head.in_tail(change.tail) + direction * head.in_tail(
            times_power(exposure.tail)
        )
    return Result(
        head.scatter(exposure.head, rest),
        sum(jax.tree.leaves(parts)),
        head.scatter(change.head, rest_change),
    )
