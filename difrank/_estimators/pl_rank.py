"""PL-Rank-3: a sampled gradient for rewards that add up over items."""

import jax
import jax.numpy as jnp
from jax import Array

from difrank._arrays.checks import ArrayLike, check_count, nan_unless, per_item
from difrank._arrays.compiled import compiled
from difrank._arrays.reductions import ReduceFn, safe_reduce
from difrank._estimators.shown import rewards_to_go, with_policy_gradient
from difrank._policy.exposure import as_rank_weights
from difrank._policy.slates import EMPTY, draw_slates, is_in_slate, log_rates_left, take_slots
from difrank._policy.softmax import best_score, policy_scores, softmax


def slate_gradient(scores: Array, rewards: Array, weights: Array, slate: Array) -> Array:
    """The PL-Rank-3 estimate from one slate of each list."""
    is_filled = slate != EMPTY
    weights = jnp.where(is_filled, jnp.broadcast_to(weights, slate.shape), 0)
    earned = weights * take_slots(rewards, slate)
    to_go = rewards_to_go(earned)
    is_shown = is_in_slate(slate, scores)
    # The derivative of a slot's log total rate is each item's chance of taking that slot.
    _, pull_back = jax.vjp(lambda s: log_rates_left(s, slate, is_shown), scores)
    (direct,) = pull_back((jnp.zeros_like(weights), weights))
    (indirect,) = pull_back((to_go - earned, -to_go))
    return rewards * direct + indirect


@compiled("samples", "reduce_fn")
def pl_rank_loss(
    key: Array,
    scores: ArrayLike,
    rewards: ArrayLike,
    *,
    rank_weights: ArrayLike | None = None,
    samples: int = 10,
    where: ArrayLike | None = None,
    reduce_fn: ReduceFn | None = jnp.mean,
) -> Array:
    r"""A sampled `expected_reward_loss`, by PL-Rank-3 (Oosterhuis, 2022).

    It is REINFORCE with reward to go, in which each slot's own reward is replaced by its mean over
    the items that could have taken the slot. Value and gradient are unbiased for $-V$ and its
    gradient by the scores. `expected_reward_loss` is usually both faster and far more accurate.

    Args:
        key: A random key.
        scores: `[..., items]`.
        rewards: `[..., items]`. No gradient reaches them.
        rank_weights: `[k]`, such as `dcg_weights(k)`. None counts the top item alone.
        samples: Slates drawn from each list.
        where: True for real items.
        reduce_fn: Reduces over the non-empty lists; None returns `[...]`.

    Example:
        >>> loss = difrank.pl_rank_loss(jax.random.key(0), [0.0, 0.0], [1, 0], samples=100_000)
        >>> round(float(loss), 2)
        -0.5
    """
    scores, mask = policy_scores(scores, where)
    weights = jax.lax.stop_gradient(as_rank_weights(rank_weights, scores))
    rewards = jax.lax.stop_gradient(per_item("rewards", rewards, scores, mask))
    fixed = jax.lax.stop_gradient(scores - best_score(scores))
    slates = draw_slates(key, fixed, len(weights), check_count("samples", samples))

    def slate_reward(slate: Array) -> Array:
        earned = jnp.where(slate == EMPTY, 0, take_slots(rewards, slate))
        return (earned * jnp.broadcast_to(weights, slate.shape)).sum(-1)

    # A constant taken off all rewards leaves the true gradient as it is, with less variance.
    usual = (softmax(fixed) * rewards).sum(-1, keepdims=True)
    gradient = jax.vmap(slate_gradient, (None, None, None, 0))(
        fixed, rewards - usual, weights, slates
    )
    value = nan_unless(~jnp.isnan(usual[..., 0]), jax.vmap(slate_reward)(slates).mean(0))
    return safe_reduce(
        -with_policy_gradient(value, scores, gradient.mean(0)), mask.any(-1), reduce_fn
    )
