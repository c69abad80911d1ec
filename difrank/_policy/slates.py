"""Slates drawn without replacement from softmax(scores): the Plackett-Luce model."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from difrank._arrays.checks import (
    ArrayLike,
    as_integers,
    check_count,
    is_concrete,
    nan_unless,
)
from difrank._arrays.compiled import compiled
from difrank._arrays.top import top_k
from difrank._policy.gumbel import perturb
from difrank._policy.softmax import best_score, policy_scores, total_rate

EMPTY = -1
_MOST_COMPARED_SLOTS = 16


@compiled("size")
def sample_slate(
    key: Array, scores: ArrayLike, *, size: int, where: ArrayLike | None = None
) -> Array:
    r"""Draws a slate from each list: `size` picks from softmax(scores), without replacement.

    The slate is the top of $s + g$, with Gumbel noise $g$ drawn in float32 or better.

    Args:
        key: A random key.
        scores: `[..., items]`. An item scored -inf is never drawn.
        size: The number of slots; it may exceed the number of items.
        where: True for real items.

    Returns:
        Item indices `[..., size]`, first pick first. A slot that nothing is left to fill holds
        -1, as does every slot of a list with a NaN score.

    Example:
        >>> difrank.sample_slate(jax.random.key(0), [0.0, 50.0, -jnp.inf], size=3).tolist()
        [1, 0, -1]
    """
    scores, _ = policy_scores(scores, where)
    return draw_slates(key, scores, check_count("size", size))


def draw_slates(key: Array, scores: Array, size: int, samples: int | None = None) -> Array:
    """`sample_slate` on checked scores, with a leading axis if `samples` is given."""
    filled = min(size, scores.shape[-1])
    noisy, slate = top_k(perturb(key, scores, samples), filled)
    is_clean = ~jnp.isnan(scores).any(-1, keepdims=True)
    slate = jnp.where((noisy > -jnp.inf) & jnp.broadcast_to(is_clean, slate.shape), slate, EMPTY)
    return jnp.pad(slate, [(0, 0)] * (slate.ndim - 1) + [(0, size - filled)], constant_values=EMPTY)


def check_slate(
    scores: ArrayLike, slate: ArrayLike, where: ArrayLike | None = None, name: str = "slate"
) -> None:
    """Raises for the first readable index that is out of range, masked or repeated."""
    if not is_concrete(slate, where):
        return
    *lists, items = np.shape(scores)
    slots = np.asarray(slate).astype(np.int64)
    slots = slots if slots.ndim > len(lists) else slots[..., None]
    mask = None if where is None else np.asarray(where, bool)
    if mask is not None:
        slots = np.where(mask.any(-1, keepdims=True), slots, EMPTY)

    def refuse(is_bad: np.ndarray, problem: str, values: np.ndarray = slots) -> None:
        if is_bad.any():
            *row, slot = (int(i) for i in np.argwhere(is_bad)[0])
            raise ValueError(f"{name}{row or ''} holds item {values[*row, slot]}, {problem}")

    refuse((slots < EMPTY) | (slots >= items), f"but expected 0 to {items - 1}, or -1 for none")
    if slots.shape[-1] > 1:
        ordered = np.sort(slots, axis=-1)
        refuse((np.diff(ordered) == 0) & (ordered[..., 1:] >= 0), "more than once", ordered)
    if mask is not None:
        refuse(~np.take_along_axis(mask, slots, axis=-1) & (slots >= 0), "which `where` masks")


@compiled(check_values=check_slate)
def slate_log_prob(scores: ArrayLike, slate: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    r"""The log-probability that the policy draws `slate`, in that order.

    $\sum_t \big(s_{a_t} - \log \sum_{j \notin a_{<t}} e^{s_j}\big)$, computed without
    cancellation however far apart the scores are.

    Args:
        scores: `[..., items]`.
        slate: Item indices `[..., k]`; slots that hold -1 are skipped. An index that is out of
            range, masked or repeated raises `ValueError`, or gives NaN under `jit`.
        where: True for real items.

    Returns:
        `[...]`; -inf for a slate with an item scored -inf.

    Example:
        >>> round(float(difrank.slate_log_prob(jnp.log(jnp.array([0.5, 0.3, 0.2])), [1, 2])), 4)
        -2.4567
    """
    scores, mask = policy_scores(scores, where)
    slate = as_integers("slate", slate)
    if slate.shape[:-1] != scores.shape[:-1] or slate.ndim != scores.ndim:
        raise ValueError(
            f"slate has shape {slate.shape}; expected {scores.shape[:-1]} + (k,) "
            f"for scores of shape {scores.shape}"
        )
    return slot_log_probs(scores, in_real_lists(slate, mask), mask).sum(-1)


def in_real_lists(slate: Array, mask: Array) -> Array:
    """`slate` as int32, emptied in fully masked lists, where padding may hold anything."""
    return jnp.where(mask.any(-1, keepdims=True), slate.astype(jnp.int32), EMPTY)


def take_slots(values: Array, slate: Array) -> Array:
    """The entry of `values` for the item in each slot. That of an empty slot is arbitrary."""
    return jnp.take_along_axis(values, slate, axis=-1, mode="clip", wrap_negative_indices=False)


def place_slots(into: Array, slate: Array, values: Array) -> Array:
    """`into`, with each slot's value at the index of its item. Empty slots are skipped."""

    def one_list(row: Array, slots: Array, values: Array) -> Array:
        return row.at[slots].set(values, mode="drop", wrap_negative_indices=False)

    return jnp.vectorize(one_list, signature="(n),(k),(k)->(n)")(into, slate, values)


def is_in_slate(slate: Array, like: Array) -> Array:
    """Marks the items of each list that its slate holds."""
    if slate.shape[-1] > _MOST_COMPARED_SLOTS:
        return place_slots(jnp.zeros_like(like, bool), slate, jnp.ones_like(slate, bool))
    position = jax.lax.broadcasted_iota(slate.dtype, like.shape, like.ndim - 1)
    marked = jnp.zeros_like(like, bool)
    for slot in range(slate.shape[-1]):
        marked |= position == slate[..., slot, None]
    return marked


def log_rates_left(scores: Array, slate: Array, is_shown: Array) -> tuple[Array, Array]:
    """For each slot, its item's score and the log of the total rate that it competed with.

    The totals add up the items not yet shown; subtracting from 1 would cancel.
    """
    lowest = jnp.finfo(scores.dtype).min / 4  # Stands in for -inf, where gradients are NaN.
    shown = jnp.where(slate == EMPTY, -jnp.inf, take_slots(scores, slate))
    others = jnp.where(is_shown, -jnp.inf, scores)
    best = best_score(others)
    rates = jnp.exp(others - best)
    log_others = best + jnp.log(total_rate(rates))
    log_others = jnp.where(rates.sum(-1, keepdims=True) == 0, lowest, log_others)
    terms = jnp.concatenate([jnp.maximum(shown, lowest), log_others], axis=-1)
    return shown, jax.lax.cumlogsumexp(terms, axis=terms.ndim - 1, reverse=True)[..., :-1]


def slot_log_probs(scores: Array, slate: Array, mask: Array) -> Array:
    """The log-probability of each pick given the earlier ones; 0 for an empty slot.

    A list with a bad index or a NaN score is NaN in every slot.
    """
    scores = scores - best_score(scores)
    is_filled = slate != EMPTY
    is_shown = is_in_slate(slate, scores)
    shown, log_left = log_rates_left(scores, slate, is_shown)
    log_probs = jnp.where(shown == -jnp.inf, -jnp.inf, shown - log_left)
    # An index that is out of range, masked or repeated marks no further real item.
    is_valid = (is_shown & mask).sum(-1, keepdims=True) == is_filled.sum(-1, keepdims=True)
    return nan_unless(is_valid & ~jnp.isnan(log_left[..., :1]), jnp.where(is_filled, log_probs, 0))
