"""Feedback on shown items, checked and shaped once for every loss that learns from it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from difrank._arrays.checks import (
    ArrayLike,
    as_array,
    as_integers,
    is_concrete,
    nan_unless,
)
from difrank._arrays.reductions import AxisName, across
from difrank._policy.slates import EMPTY, check_slate, slot_log_probs
from difrank._policy.softmax import policy_scores

_ROUNDING = 1e-3  # A stored probability of 1 may come back slightly above it.


class Feedback(NamedTuple):
    """A batch of slates, where one pick is a slate of one slot.

    A *step* is what earns one reward: each slot, or the whole slate.
    """

    scores: Array  # [..., items], -inf where masked
    slate: Array  # [..., k]
    log_probs: Array  # [..., steps], 0 for an empty step
    rewards: Array  # [..., steps], 0 for an empty step
    is_step: Array  # [..., steps]
    is_list: Array  # [...]
    reward_shape: tuple[int, ...]  # as the caller gave it


def read_feedback(
    scores: ArrayLike, actions: ArrayLike, rewards: ArrayLike, where: ArrayLike | None
) -> Feedback:
    """Checks shapes and scores the actions under the policy."""
    scores, mask = policy_scores(scores, where)
    actions, rewards = as_integers("actions", actions), as_array("rewards", rewards)
    lists = scores.shape[:-1]
    if actions.shape != lists and (actions.shape[:-1] != lists or actions.shape[-1] == 0):
        raise ValueError(
            f"actions has shape {actions.shape}; expected {lists} for one pick or {lists} + (k,) "
            f"for a slate, since scores has shape {scores.shape}"
        )
    if rewards.shape not in (actions.shape, lists):
        raise ValueError(
            f"rewards has shape {rewards.shape}; expected the shape of actions, {actions.shape}"
            + (f", or {lists} for one reward per slate" if actions.shape != lists else "")
        )
    is_list = mask.any(-1)
    slate = (actions[..., None] if actions.shape == lists else actions).astype(jnp.int32)
    slate = jnp.where(is_list[..., None], slate, EMPTY)
    log_probs, is_step = slot_log_probs(scores, slate, mask), slate != EMPTY
    reward_shape = rewards.shape
    if reward_shape == lists:
        rewards = rewards[..., None]
        log_probs, is_step = log_probs.sum(-1, keepdims=True), is_step.any(-1, keepdims=True)
    rewards = jnp.where(is_step, jax.lax.stop_gradient(rewards).astype(scores.dtype), 0)
    return Feedback(scores, slate, log_probs, rewards, is_step, is_list, reward_shape)


def check_logged(
    scores: ArrayLike, actions: ArrayLike, propensities: ArrayLike | None, where: ArrayLike | None
) -> None:
    """Raises for a bad action or propensity that can be read; traced ones give NaN instead."""
    if not is_concrete(where):
        return  # Which lists are padding is unknown.
    is_list = np.True_ if where is None else np.any(np.asarray(where), axis=-1)
    if is_concrete(actions):
        given = np.asarray(actions)
        is_read = is_list[..., None] if given.ndim > len(np.shape(scores)) - 1 else is_list
        check_slate("actions", np.where(is_read, given.astype(np.int64), EMPTY), scores, where)
    if propensities is not None and is_concrete(propensities):
        check_probabilities("propensities", propensities, is_list)


def check_probabilities(name: str, values: ArrayLike, where: ArrayLike) -> None:
    """Raises for the first of the marked, concrete `values` that is not in (0, 1]."""
    given = np.asarray(values, np.float64)
    is_bad = ~((given > 0) & (given <= 1 + _ROUNDING)) & np.asarray(where, bool)
    if is_bad.any():
        row = [int(i) for i in np.argwhere(is_bad)[0]]
        raise ValueError(f"{name}{row or ''} is {given[*row]}; expected a probability above zero")


def log_of_probabilities(values: Array, where: Array, like: Array) -> Array:
    """Constant logarithms: 0 where masked, and NaN for a value that is not in (0, 1]."""
    values = jnp.where(where, jax.lax.stop_gradient(values).astype(like.dtype), 1)
    return nan_unless((values > 0) & (values <= 1 + _ROUNDING), jnp.log(values))


def importance_weights(feedback: Feedback, propensities: ArrayLike | None) -> Array:
    """The constant ratio of each slate's probability to its propensity, shaped `[...]`."""
    log_prob = jax.lax.stop_gradient(feedback.log_probs).sum(-1)
    if propensities is None:
        # The slate was drawn from the scores, so one that they rule out is an error.
        return nan_unless(jnp.isfinite(log_prob), jnp.ones_like(log_prob))
    propensities = as_array("propensities", propensities)
    if propensities.shape != log_prob.shape:
        raise ValueError(
            f"propensities has shape {propensities.shape}; expected {log_prob.shape}, "
            "the probability of each list's pick or whole slate"
        )
    return jnp.exp(log_prob - log_of_probabilities(propensities, feedback.is_list, log_prob))


def mean_of_others(values: Array, where: Array, axes: tuple[int, ...], name: AxisName) -> Array:
    """For each entry, the mean along `axes` of the other marked entries; 0 if there is none."""
    own, counts = jnp.where(where, values, 0), where.astype(values.dtype)
    total = across(name, own.sum(axes, keepdims=True))
    count = across(name, counts.sum(axes, keepdims=True))
    return (total - own) / jnp.maximum(count - counts, 1)


def as_baseline(baseline: ArrayLike, reward_shape: tuple[int, ...], like: Array) -> Array:
    """The caller's baseline as a constant with the shape of the rewards."""
    baseline = as_array("baseline", baseline)
    fits = baseline.ndim == len(reward_shape) and all(
        size in (1, full) for size, full in zip(baseline.shape, reward_shape, strict=True)
    )
    if baseline.ndim and not fits:
        raise ValueError(
            f"baseline has shape {baseline.shape}; expected a number, or as many axes as rewards, "
            f"{reward_shape}, each of that size or of size 1"
        )
    return jnp.broadcast_to(jax.lax.stop_gradient(baseline).astype(like.dtype), reward_shape)


def advantages(
    feedback: Feedback, returns: Array, baseline: ArrayLike | None, axis_name: AxisName
) -> Array:
    """`returns` minus the baseline, for each step; 0 for an empty one."""
    if baseline is None:
        list_axes = tuple(range(returns.ndim - 1))
        baseline = mean_of_others(returns, feedback.is_step, list_axes, axis_name)
    else:
        baseline = as_baseline(baseline, feedback.reward_shape, returns).reshape(returns.shape)
    return jnp.where(feedback.is_step, returns - baseline, 0)


def rewards_to_go(rewards: Array) -> Array:
    """The sum of each step's reward and the later ones, which are all that its pick can affect."""
    return jax.lax.cumsum(rewards, axis=rewards.ndim - 1, reverse=True)


def with_policy_gradient(value: Array, log_probs: Array, credit: Array) -> Array:
    """`value`, with the gradient of the sum of `credit * log_probs` over the last axis."""
    log_probs = jnp.where(log_probs == -jnp.inf, 0, log_probs)
    change = log_probs - jax.lax.stop_gradient(log_probs)
    return jax.lax.stop_gradient(value) + (jax.lax.stop_gradient(credit) * change).sum(-1)
