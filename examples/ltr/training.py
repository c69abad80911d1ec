"""Trains an ensemble of networks, averages their weights over time, and stops early."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.typing import NDArray
from tqdm import trange

import difrank
from difrank.data import Letor, Lists
from ltr.losses import TOPN, Loss, blend
from ltr.network import Network

ROWS_PER_BATCH = 768
PATIENCE = 10


@dataclasses.dataclass(frozen=True)
class Settings:
    loss: Loss = blend
    members: int = 8
    width: int = 128
    noise: float = 0.2
    dropout: float = 0.25
    learning_rate: float = 2e-3
    epochs: int = 50
    seed: int = 0


class State(NamedTuple):
    """One network's training state; with a leading axis on each array, the ensemble's."""

    params: Any
    average: Any
    optimizer: Any
    key: Array


def fit(train: Letor, valid: Letor, settings: Settings) -> Callable[[Letor], NDArray]:
    """Returns a function that scores rows with the best epoch's ensemble."""
    lists = Lists(train.ids)
    labels = train.labels.astype(np.float32)
    batch_size = max(round(ROWS_PER_BATCH / lists.lengths.mean()), 2)
    network = Network(math.ceil(labels.max()), settings.width, settings.noise, settings.dropout)
    optimizer = optax.adamw(
        settings.learning_rate,
        b2=0.99,
        weight_decay=0.1,
        mask=lambda params: jax.tree.map(lambda array: array.ndim == 2, params),
    )

    def start(key: Array) -> State:
        init_key, key = jax.random.split(key)
        params = network.init(init_key, train.features[None, :1], jnp.ones((1, 1), bool))
        return State(params, params, optimizer.init(params), key)

    @jax.jit
    def step(states: State, count: float, inputs: Array, labels: Array, where: Array) -> State:
        def update(state: State) -> State:
            key, noise_key, loss_key = jax.random.split(state.key, 3)

            def loss(params: Any) -> Array:
                rngs = {"noise": noise_key}
                outputs: Any = network.apply(params, inputs, where, training=True, rngs=rngs)
                # A batch of few lists counts for less, so that every query counts the same.
                share = where.any(-1).sum(dtype=outputs.dtype) / batch_size
                return share * settings.loss(loss_key, outputs, labels, where)

            gradient = jax.grad(loss)(state.params)
            updates, moments = optimizer.update(gradient, state.optimizer, state.params)
            params = optax.apply_updates(state.params, updates)
            # The average spans the last quarter or so of the steps, and replaces a schedule.
            average = optax.incremental_update(params, state.average, 4 / (count + 8))
            return State(params, average, moments, key)

        # One member at a time stays in a CPU's cache.
        return jax.lax.map(update, states)

    @jax.jit
    def score(params: Any, inputs: Array, where: Array) -> Array:
        outputs: Any = jax.lax.map(lambda member: network.apply(member, inputs, where), params)
        return outputs[..., 0].mean(0)

    def predict(params: Any, rows: Letor) -> NDArray:
        return Lists(rows.ids).map(functools.partial(score, params), rows.features, batch_size=64)

    keys = jax.random.split(jax.random.key(settings.seed), settings.members)
    states, rng, count = jax.jit(jax.vmap(start))(keys), np.random.default_rng(settings.seed), 0
    best, best_ndcg, best_epoch = None, -np.inf, 0
    with trange(settings.epochs, unit="epoch", disable=None, leave=False) as epochs:
        for epoch in epochs:
            for batch in lists.batches(batch_size, rng=rng):
                inputs = batch.pad(train.features)
                states = step(states, float(count), inputs, batch.pad(labels), batch.where)
                count += 1
            ndcg = ndcg_per_query(predict(states.average, valid), valid).mean()
            if np.isnan(ndcg):
                raise FloatingPointError(f"training diverged in epoch {epoch + 1}")
            epochs.set_postfix(validation=f"{ndcg:.4f}")
            if ndcg >= best_ndcg:
                best, best_ndcg, best_epoch = states.average, ndcg, epoch
            if epoch - best_epoch >= PATIENCE:
                break
    return functools.partial(predict, best)


def ndcg_per_query(scores: NDArray, rows: Letor) -> NDArray:
    """NDCG@10 in order of query id. A query with no relevant document scores 0."""
    lists = Lists(rows.ids)
    ndcg = difrank.ndcg_metric(
        lists.pad(scores), lists.pad(rows.labels), where=lists.where, topn=TOPN, reduce_fn=None
    )
    return np.asarray(ndcg, dtype=float)
