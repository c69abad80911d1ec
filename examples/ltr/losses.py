"""The default blend of losses, and any of the library's by name."""

import inspect
from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

import difrank

TOPN = 10

# Takes a key, the network's outputs, labels and a mask.
Loss: TypeAlias = Callable[[Array, Array, Array, Array], Array]


def blend(key: Array, outputs: Array, labels: Array, where: Array) -> Array:
    """Two ranking losses on the score, and an ordinal loss on the other outputs.

    The ordinal loss learns from every document, even in a query whose labels are all equal,
    and so steadies the hidden layers that the score shares.
    """
    scores, logits = outputs[..., 0], outputs[..., 1:]
    rarity = 1.5 * jnp.arange(logits.shape[-1], dtype=logits.dtype)  # High grades start unlikely.
    ordinal = difrank.ordinal_loss(logits - rarity[None, None], labels, where=where)

    gains = jnp.exp2(labels) - 1
    shares = gains / jnp.maximum(gains.sum(-1, keepdims=True), 1)
    softmax = difrank.softmax_loss(scores, shares, where=where)
    # LambdaRank comes multiplied by the list's length, which would favour long lists.
    per_length = jnp.broadcast_to(1 / jnp.maximum(where.sum(-1, keepdims=True), 1), where.shape)
    lambdarank = difrank.lambdarank_loss(
        scores,
        labels,
        where=where,
        weights=per_length,
        topn=TOPN,
        normalize=True,
        reduce_fn=jnp.sum,
    )
    queries = where.any(-1).sum(dtype=scores.dtype)
    return ordinal + 0.2 * softmax + 0.4 * lambdarank / queries


def on_scores(function: Callable[..., Array]) -> Loss:
    """Trains the score alone with a loss of difrank or Rax, passing the arguments it names."""
    parameters = inspect.signature(function).parameters

    def loss(key: Array, outputs: Array, labels: Array, where: Array) -> Array:
        arguments = {
            "key": key,
            "scores": outputs[..., 0],
            "labels": labels,
            "rewards": labels,
            "where": where,
            "topn": TOPN,
            "rank_weights": difrank.dcg_weights(TOPN),
            "thresholds": jnp.arange(outputs.shape[-1] - 1),
        }
        return function(**{name: arguments[name] for name in parameters if name in arguments})

    return loss


def needs_only_labels(function: Callable[..., Array]) -> bool:
    """False for the losses that learn from logged actions or clicks."""
    parameters = inspect.signature(function).parameters.values()
    required = {each.name for each in parameters if each.default is each.empty}
    return required <= {"key", "scores", "labels", "rewards", "topn", "rank_weights"}


LOSSES: dict[str, Loss] = {
    "blend": blend,
    "approx_ndcg_loss": on_scores(difrank.approx_t12n(difrank.ndcg_metric)),
    **{
        name: on_scores(getattr(difrank, name))
        for name in difrank.__all__
        if name.endswith("_loss") and needs_only_labels(getattr(difrank, name))
    },
}
