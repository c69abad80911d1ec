"""The confidence interval that all estimators share. An interval is an array `[low, high]`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from difrank.off_policy._log import Log, Weighting
from difrank.off_policy._moments import Bounds, Spread, Units
from difrank.off_policy._weights import SIGNIFICANT, Diagnosis

WIDTH_BUDGET = 1.2
"""The width of a large, mild log's interval, at most, in normal intervals."""


class Evidence(NamedTuple):
    """The estimate, and what the weights say about the log."""

    terms: Array  # [...]: their mean is the estimate.
    value: Array
    spread: Spread
    weights: Diagnosis


def interval(
    units: Units, log: Log, evidence: Evidence, rewards: Array, max_weight: Array | None, z: Array
) -> Array:
    """The interval for rewards within `rewards`, as the manual's page on logged data derives it."""
    attention = jnp.stack(units.extremes(log.attention.sum(-1)))
    possible = jnp.stack([(rewards[0] * attention).min(), (rewards[1] * attention).max()])
    worst_case, worst_margins = _worst_case(units, log, rewards, possible, z)
    if max_weight is None:
        trust = _trust(units, log, evidence, rewards)
        relief = _budgeted(worst_case, evidence, z) - worst_case
        result = worst_case + jnp.where(trust > 0, trust * relief, 0)
    else:
        own, margins = _with_max_weight(units, log, evidence, rewards, max_weight, z)
        # To take the tighter *end* would give chance two tries at missing the truth.
        is_better = (margins < worst_margins) & (evidence.weights.shortfall < SIGNIFICANT)
        result = jnp.where(is_better, own, worst_case)
    possible = _difference([possible] * len(log.policies))
    return jnp.clip(_hull(result, evidence.value), possible[0], possible[1])


def _difference(intervals: list[Array]) -> Array:
    """The range of the first quantity, less the second if there is one."""
    return intervals[0] if len(intervals) == 1 else intervals[0] - intervals[1][::-1]


def _hull(ends: Array, more: Array) -> Array:
    points = jnp.append(ends, more)
    return jnp.stack([jnp.nanmin(points), jnp.nanmax(points)])


def _worst_case(units: Units, log: Log, rewards: Array, possible: Array, z: Array) -> Bounds:
    """Bounds that hold whatever the actions that the log missed would pay.

    `r + w (reward - r)` credits all of the target's unseen mass with the reward `r`. With the
    lowest `r` it has a floor and is too low on average; with the highest, the reverse. Neither
    needs a bound on `w`.
    """

    def credited(policy: Weighting, reward: Array) -> Array:
        default = log.attention * reward
        return (default + policy.weights * (log.rewards - default)).sum(-1)

    def limits(policy: Weighting) -> Array:
        # A click in a slot that is seldom examined exceeds that slot's largest mean reward.
        overshoot = (policy.weights * (1 - log.attention)).max()
        return possible + overshoot * _hull(rewards, jnp.zeros_like(overshoot))

    target, *others = log.policies
    low = credited(target, rewards[0]) - sum(credited(other, rewards[1]) for other in others)
    high = credited(target, rewards[1]) - sum(credited(other, rewards[0]) for other in others)
    return units.bounds(low, high, _difference([limits(policy) for policy in log.policies]), z)


def _trust(units: Units, log: Log, evidence: Evidence, rewards: Array) -> Array:
    """1 for a large log with mild weights and no sign of unseen mass, falling to 0 otherwise."""

    def ramp(x: Array, none: float, full: float) -> Array:
        return jnp.clip((x - none) / (full - none), 0, 1)

    target, *others = log.policies
    heaviest = jnp.abs(target.weights - sum(other.weights for other in others)).max()
    # The most that one more row could move the estimate, or that one unit did.
    reach = jnp.maximum(heaviest * (rewards[1] - rewards[0]) / units.rows, evidence.spread.largest)
    return (
        ramp(units.rows, 2000, 4000)
        * ramp(units.count, 20, 50)
        * jnp.where(reach == 0, 1, ramp((evidence.spread.error / reach) ** 2, 1, 3))
        * ramp(evidence.weights.error, 0.025, 0.015)
        * ramp(evidence.weights.shortfall, SIGNIFICANT + 0.5, SIGNIFICANT - 0.5)
    )


def _budgeted(worst_case: Array, evidence: Evidence, z: Array) -> Array:
    """The normal interval, stretched towards the worst case as far as `WIDTH_BUDGET` allows."""
    margin = z * evidence.spread.error
    normal = evidence.value + jnp.stack([-margin, margin])
    stretch = _hull(worst_case, normal) - normal
    allowed, wanted = (WIDTH_BUDGET - 1) * 2 * margin, stretch[1] - stretch[0]
    return normal + stretch * jnp.where(wanted > allowed, allowed / wanted, 1)


def _with_max_weight(
    units: Units, log: Log, evidence: Evidence, rewards: Array, max_weight: Array, z: Array
) -> Bounds:
    """Bounded weights bound the estimator's own terms, which often vary less."""

    def limits(policy: Weighting) -> Array:
        residuals = rewards - jnp.stack(units.extremes(policy.baseline))[::-1]
        heaviest = max_weight * log.rewards.shape[-1]
        reach = heaviest * _hull(residuals, jnp.zeros_like(heaviest))
        return jnp.stack(units.extremes(policy.offset)) + reach

    term_limits = _difference([limits(policy) for policy in log.policies])
    return units.bounds(evidence.terms, evidence.terms, term_limits, z)
