"""A small network that scores each document in the context of its query's other documents."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

KNOTS = (-2.0, -1.2, -0.4, 0.4, 1.2, 2.0)


class Network(nn.Module):
    """Takes `[lists, items, 2, features]` to `[lists, items, 1 + grades]`.

    The outputs are the score, then a logit for reaching each grade.
    """

    grades: int
    width: int
    noise: float
    dropout: float

    @nn.compact
    def __call__(self, inputs: Array, where: Array, *, training: bool = False) -> Array:
        if training:
            inputs += self.noise * 12**0.5 * (self.uniform(inputs.shape) - 0.5)
        overall, within_query = inputs[:, :, 0], inputs[:, :, 1]

        # Ramps let the network put a threshold on one feature, as a tree does.
        ramps = [jnp.clip(2.5 * (overall - knot), -1, 1) for knot in KNOTS]
        views = [overall, within_query / 2, *ramps]
        # One gate a feature, which learns faster than the weights, turns useless features down.
        gates = self.param("gates", nn.initializers.zeros, (1, 1, inputs.shape[-1]), jnp.float32)
        hidden = jnp.concatenate([view * 2 * nn.sigmoid(30 * gates) for view in views], axis=-1)

        hidden = self.activate(nn.Dense(self.width)(hidden), training)
        real = where[..., None].astype(hidden.dtype)
        context = (hidden * real).sum(1, keepdims=True) / jnp.maximum(real.sum(1, keepdims=True), 1)
        context = nn.Dense(self.width, kernel_init=nn.initializers.zeros)(context)
        hidden = self.activate(nn.Dense(self.width)(hidden) + context, training)
        return nn.Dense(1 + self.grades, kernel_init=nn.initializers.normal(0.01))(hidden)

    def activate(self, hidden: Array, training: bool) -> Array:
        if training:
            hidden = jnp.where(self.uniform(hidden.shape) < self.dropout, 0, hidden)
            hidden /= 1 - self.dropout
        return nn.relu(hidden)

    def uniform(self, shape: tuple[int, ...]) -> Array:
        """Coarse uniform noise, four values a random word: on a CPU the words cost the most."""
        *leading, last = shape
        words = jax.random.bits(self.make_rng("noise"), (*leading, -(-last // 4)), jnp.uint32)
        octets = jax.lax.bitcast_convert_type(words, jnp.uint8).reshape(*leading, -1)
        return (octets[..., :last].astype(jnp.float32) + 0.5) / 256
