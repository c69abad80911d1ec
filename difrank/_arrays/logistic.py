"""Logistic arithmetic that is right at a logit of zero and at infinity."""

import jax.numpy as jnp
from jax import Array

# Beyond any real score, yet its sums and differences do not overflow.
HUGE = 1e30


def finite(scores: Array) -> Array:
    """Replaces infinities, whose differences would be NaN. NaN stays."""
    return jnp.where(jnp.isinf(scores), jnp.sign(scores) * HUGE, scores)


def weigh(weights: Array, values: Array) -> Array:
    """A product in which a weight of zero cancels an infinite value."""
    return weights * jnp.where((weights == 0) & jnp.isinf(values), 0, values)


def _magnitude(x: Array) -> Array:
    """`abs` that takes the same branch at zero as `x > 0`, so derivatives hold there."""
    return jnp.where(x > 0, x, -x)


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`, with one exponential for both the value and the gradient."""
    return jnp.where(x > 0, x, 0) + jnp.log1p(jnp.exp(-_magnitude(x)))


def binary_cross_entropy(logits: Array, labels: Array) -> Array:
    """Elementwise, for labels in [0, 1]."""
    margin = _magnitude(logits)
    return weigh(jnp.where(logits > 0, 1 - labels, labels), margin) + jnp.log1p(jnp.exp(-margin))


def clip_labels(labels: Array, high: float = jnp.inf) -> Array:
    """Labels in `[0, high]`. Unlike `jnp.clip`, it keeps the whole gradient at either end."""
    return jnp.where(labels < 0, 0, jnp.where(labels > high, high, labels))
