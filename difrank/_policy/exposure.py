"""How much attention each item can expect from the policy, computed without sampling."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from difrank._core.checks import ArrayLike, as_array, check_count
from difrank._core.compiled import compiled
from difrank._core.gradients import first_order_only, straight_through
from difrank._platform.symmetric import symmetric_linear
from difrank._policy.quadrature.grid import FINE, STANDARD, Resolution
from difrank._policy.quadrature.head import Head, head_size
from difrank._policy.quadrature.integral import Direction, differentiate, integrate
from difrank._policy.quadrature.tail import POWERS, constants
from difrank._policy.softmax import best_score, policy_scores, softmax

MOST_RANKS = 2048
# This far below the score at the last weighted rank, exposure is proportional to the rate.
_DEEP = 30.0


class Rest(NamedTuple):
    """The items of each list that its scores leave out. None is above the head's last score."""

    floor: Array  # [...], a constant from their best score up to the head's last
    moments: Array  # [4, ...], the sums of exp(p * (score - floor)) for p from 1 to 4


def dcg_weights(topn: int) -> Array:
    r"""The discounts of DCG, $1 / \log_2(1 + \text{rank})$, for ranks 1 to `topn`.

    Example:
        >>> [round(weight, 3) for weight in difrank.dcg_weights(3).tolist()]
        [1.0, 0.631, 0.5]
    """
    return jnp.asarray(1 / np.log2(np.arange(check_count("topn", topn)) + 2.0))


def as_rank_weights(rank_weights: ArrayLike | None, scores: Array) -> Array:
    """One weight for each rank that the lists can fill; None weighs the top rank alone."""
    weights = as_array("rank_weights", [1.0] if rank_weights is None else rank_weights)
    if weights.ndim != 1 or not weights.size:
        raise ValueError(f"rank_weights has shape {weights.shape}; expected [k] with k >= 1")
    return weights[: ranks_to_fill(len(weights), scores)].astype(scores.dtype)


def ranks_to_fill(topn: int, scores: Array) -> int:
    """`topn`, cut down to the length of the lists."""
    ranks = min(check_count("topn", topn), scores.shape[-1])
    if ranks > MOST_RANKS:
        raise ValueError(
            f"the exact method handles up to {MOST_RANKS} ranks, got {ranks}; "
            "lower topn or shorten rank_weights"
        )
    return ranks


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _by_quadrature(
    scores: Array, weights: Array, unlisted: Array | None, head: Head, resolution: Resolution
) -> Array:
    return integrate(scores, head, weights, resolution, unlisted)


@functools.partial(_by_quadrature.defjvp, symbolic_zeros=True)
def _by_quadrature_jvp(
    resolution: Resolution, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    fixed = *jax.tree.map(first_order_only, primals[:3]), primals[3]
    scores, _, unlisted, _ = fixed
    score_change, weight_change, unlisted_change, _ = tangents
    result = _by_quadrature(*fixed, resolution)

    def apply_jacobian(fixed: tuple[Any, ...], direction: Direction) -> Direction:
        scores, weights, unlisted, head = fixed
        direction = direction._replace(items=jnp.where(scores == -jnp.inf, 0, direction.items))
        *_, in_head, in_tail = differentiate(scores, head, weights, resolution, direction, unlisted)
        return in_tail._replace(items=head.add(in_tail.items, in_head))

    def filled(tangent: Any, like: Array) -> Array:
        # The product gives the tangent the type of `like`, which varies across the same shards.
        ones = jnp.ones_like(like)
        return 0 * ones if isinstance(tangent, SymbolicZero) else tangent * ones

    changes = []
    if not all(isinstance(t, SymbolicZero | None) for t in (score_change, unlisted_change)):
        direction = Direction(
            filled(score_change, result),
            None
            if unlisted is None
            else filled(unlisted_change, unlisted) / constants(POWERS, unlisted),
        )
        changes.append(symmetric_linear(apply_jacobian, fixed, direction).items)
    if not isinstance(weight_change, SymbolicZero):
        changes.append(exposure_change(scores, weight_change, unlisted, primals[3]))
    return result, sum(changes[1:], changes[0])


def exposure_change(
    scores: Array, weight_change: Array, unlisted: Array | None = None, head: Head | None = None
) -> Array:
    """The derivative of exposure along a change of the rank weights, in which it is linear."""
    probs = _each_rank(scores, len(weight_change), unlisted, None if unlisted is None else head)
    return jnp.tensordot(probs, weight_change, 1, precision="highest")


def exposure_of(scores: Array, weights: Array) -> Array:
    """`exposure` of checked scores and weights."""
    if len(weights) == 1:
        return weights[0] * softmax(scores)
    return _by_quadrature(scores, weights, None, Head.of(scores, head_size(len(weights))), STANDARD)


def log_exposure_of(scores: Array, weights: Array, rest: Rest | None = None) -> Array:
    """The logarithm of `exposure_of`, however small that is; -inf for an item never shown.

    `rest` is for several ranks. With it, `scores` must hold at least each list's
    `head_size(len(weights))` best items, and as many slots. An exposure that is not positive counts
    as 1e-30, with no derivative.
    """
    is_shown = scores != -jnp.inf
    if len(weights) == 1:
        best = best_score(scores)
        total = jnp.exp(scores - best).sum(-1, keepdims=True)
        logs = scores - best - jnp.log(jnp.where(total == 0, 1, total)) + jnp.log(weights[0])
        return jnp.where(is_shown, logs, -jnp.inf)

    head = Head.of(scores, head_size(len(weights)), needs_tail=rest is not None)
    last = head.best[..., len(weights) - 1, None]
    deep = last - jnp.maximum(_DEEP, 1e-6 * jnp.abs(last))  # far enough not to round back

    def lifted(values: Array) -> Array:
        return jnp.where(values == -jnp.inf, values, jnp.maximum(values, deep))

    head = head._replace(
        best=lifted(head.best),
        floor=None if head.floor is None else lifted(head.floor),
    )
    unlisted = None
    if rest is not None and head.floor is not None:
        shift = jax.lax.stop_gradient(jnp.fmin(rest.floor[..., None] - head.floor, 0))
        unlisted = jnp.moveaxis(rest.moments, 0, -1) * jnp.exp(constants(POWERS, shift) * shift)
    finite = jnp.where(is_shown, scores, 0)
    raised = lifted(scores)
    exposure = _by_quadrature(straight_through(raised, finite), weights, unlisted, head, STANDARD)
    logs = jnp.log(jnp.where(exposure < 1e-30, 1e-30, exposure))
    return jnp.where(is_shown, logs - jax.lax.stop_gradient(raised - finite), -jnp.inf)


def _each_rank(
    scores: Array, ranks: int, unlisted: Array | None = None, head: Head | None = None
) -> Array:
    if ranks == 1:
        return softmax(scores)[..., None]
    head = Head.of(scores, head_size(ranks, FINE)) if head is None else head

    def at_rank(one_hot: Array) -> Array:
        return _by_quadrature(scores, one_hot, unlisted, head, FINE)

    return jax.vmap(at_rank, out_axes=-1)(jnp.eye(ranks, dtype=scores.dtype))


def _as_probabilities(values: Array) -> Array:
    """Removes rounding past 0 and 1, and leaves the derivative as it is."""
    return straight_through(jnp.clip(values, 0, 1), values)


@compiled()
def exposure(
    scores: ArrayLike, *, rank_weights: ArrayLike, where: ArrayLike | None = None
) -> Array:
    r"""The expected weight of the rank that each item gets.

    $e_i = \sum_k w_k\, P(i \text{ is at rank } k)$ under the Plackett-Luce policy. It can be
    differentiated once, in forward or reverse mode.

    Args:
        scores: `[..., items]`.
        rank_weights: $w$, `[k]`, such as `dcg_weights(k)`. It may be longer than the lists.
        where: True for real items.

    Returns:
        `[..., items]`.

    Example:
        >>> scores = jnp.log(jnp.array([0.5, 0.3, 0.2]))
        >>> [round(e, 3) for e in difrank.exposure(scores, rank_weights=[1.0, 0.6]).tolist()]
        [0.704, 0.525, 0.371]
    """
    scores, mask = policy_scores(scores, where)
    return jnp.where(mask, exposure_of(scores, as_rank_weights(rank_weights, scores)), 0)


@compiled("topn")
def selection_probs(scores: ArrayLike, *, topn: int = 1, where: ArrayLike | None = None) -> Array:
    r"""The probability that each item is among the first `topn` that the policy draws.

    $\sum_{k \le n} P(i \text{ is at rank } k)$, which is $\mathrm{softmax}(s)_i$ for $n = 1$.

    Args:
        scores: `[..., items]`.
        topn: $n$, the size of the slate.
        where: True for real items.

    Returns:
        `[..., items]`.

    Example:
        >>> scores = jnp.log(jnp.array([0.5, 0.3, 0.2]))
        >>> [round(p, 3) for p in difrank.selection_probs(scores, topn=2).tolist()]
        [0.839, 0.675, 0.486]
    """
    scores, mask = policy_scores(scores, where)
    weights = jnp.ones(ranks_to_fill(topn, scores), scores.dtype)
    return jnp.where(mask, _as_probabilities(exposure_of(scores, weights)), 0)


@compiled("topn")
def rank_probs(scores: ArrayLike, *, topn: int, where: ArrayLike | None = None) -> Array:
    r"""The probability of each item at each of the first `topn` ranks.

    $P(i \text{ is at rank } k)$ under the Plackett-Luce policy. The result is never negative, and
    is within 1% even for probabilities of 1e-6, so it can serve as propensities.

    Args:
        scores: `[..., items]`.
        topn: The number of ranks; it may exceed the number of items.
        where: True for real items.

    Returns:
        `[..., items, topn]`.

    Example:
        >>> probs = difrank.rank_probs(jnp.log(jnp.array([0.5, 0.3, 0.2])), topn=2)
        >>> [round(p, 3) for p in probs[:, 1].tolist()]
        [0.339, 0.375, 0.286]
    """
    scores, mask = policy_scores(scores, where)
    ranks = ranks_to_fill(topn, scores)
    can_be_filled = (scores != -jnp.inf).sum(-1)[..., None, None] > jax.lax.broadcasted_iota(
        jnp.int32, (*scores.shape, ranks), scores.ndim
    ).astype(int)
    probs = jnp.where(mask[..., None] & can_be_filled, _each_rank(scores, ranks), 0)
    return jnp.pad(_as_probabilities(probs), [(0, 0)] * scores.ndim + [(0, topn - ranks)])
