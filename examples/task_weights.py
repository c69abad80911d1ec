"""Learns a value model's task weights from reward, instead of setting them by hand.

A constructed world: flashy items get clicks, good items get likes, and the reward is whether the
user comes back. What a click and a like add to that is hidden from the ranker, which sees the
reward only for the item it showed. See docs/several-tasks.md.
"""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import difrank
import difrank.nn
from common.plots import COLORS, figure

TASKS = ("click", "like")
WORTH = np.array([[0.6, 0.2], [0.35, 0.45], [0.1, 0.7]])  # Three products: what each task adds.
LIKE_SHARES = np.linspace(0, 1, 21)  # Hand-set weights: (1 - share, share).
RANKER = difrank.nn.MultiTaskRanker(TASKS, hidden=(32,), learn_weights=True)


def draw_lists(key: Array, lists: int) -> tuple[Array, Array]:
    """Features `[lists, items, 2]`, and each task's true chance `[lists, items, tasks]`."""
    features = jax.random.normal(key, (lists, 10, 2))
    flash, quality = features[..., 0], features[..., 1]
    logits = jnp.stack([flash + 0.2 * quality - 0.5, quality - 0.7 * flash - 1.5], axis=-1)
    return features, jax.nn.sigmoid(logits)


def loss(variables: Any, key: Array, worth: Array) -> Array:
    list_key, label_key, pick_key, reward_key = jax.random.split(key, 4)
    features, chances = draw_lists(list_key, 256)
    labels = jax.random.bernoulli(label_key, chances).astype(chances.dtype)
    logits, scores = RANKER.apply(variables, features)
    picks = difrank.sample_slate(pick_key, scores, size=1)
    came_back = jax.random.bernoulli(
        reward_key, 0.1 + jnp.take_along_axis(labels @ worth, picks, 1)
    )
    # The first term trains the heads; the second reaches only the task weights.
    bce = difrank.pointwise_sigmoid_loss(logits, labels)
    return bce + difrank.reinforce_loss(scores, picks, came_back)


@functools.partial(jax.jit, static_argnames="steps")
def train(key: Array, worth: Array, steps: int) -> Any:
    # Adam would grow both weights at one pace; their ratio is what matters, so they get plain SGD.
    optimizer = optax.partition(
        {"tasks": optax.adam(optax.cosine_decay_schedule(0.02, steps)), "value": optax.sgd(5.0)},
        {"params": {"tasks": "tasks", "value": "value"}},
    )

    def step(state: tuple, key: Array) -> tuple[tuple, None]:
        variables, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(variables, key, worth), moments)
        return (optax.apply_updates(variables, updates), moments), None

    variables = RANKER.init(key, jnp.zeros((1, 1, 2)))
    state = variables, optimizer.init(variables)
    return jax.lax.scan(step, state, jax.random.split(key, steps))[0][0]


def task_rates(weights: Array, logits: Array, chances: Array) -> Array:
    """Each task's true rate when the top item under these task weights is shown."""
    scores = difrank.nn.ValueModel(weights).apply({}, logits)
    return chances[jnp.arange(len(chances)), scores.argmax(-1)].mean(0)


def main(argv: Sequence[str] | None = None) -> list[dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path, default="task_weights.png")
    parser.add_argument("--quick", action="store_true", help="train briefly")
    args = parser.parse_args(argv)
    train_key, test_key = jax.random.split(jax.random.key(0))
    features, chances = draw_lists(test_key, 20_000)

    rows = []
    with figure(args.plot, columns=2) as (trade_off, calibration):
        for worth, color in zip(WORTH, COLORS[2:], strict=False):
            variables = train(train_key, worth, 800 if args.quick else 2000)
            logits = RANKER.apply(variables, features).logits
            weights = variables["params"]["value"]["task_weights"]
            learned = np.array(task_rates(weights, logits, chances))
            by_hand = np.array([task_rates((1 - s, s), logits, chances) for s in LIKE_SHARES])
            rewards, predicted = 0.1 + by_hand @ worth, jax.nn.sigmoid(logits)
            ratios = predicted.mean((0, 1)) / chances.mean((0, 1))
            rows.append(
                {
                    "true share": worth[1] / worth.sum(),
                    "learned share": weights[1] / weights.sum(),
                    "equal weights": rewards[len(rewards) // 2],
                    "best by hand": rewards.max(),
                    "learned": 0.1 + learned @ worth,
                    **{f"{task} ratio": ratio for task, ratio in zip(TASKS, ratios, strict=True)},
                }
            )
            label = "learned; click worth {}, like {}".format(*worth)
            trade_off.plot(*learned, "*", color=color, markersize=15, label=label, zorder=3)

        # The heads are the same in each product, since no reward reaches them.
        trade_off.plot(*by_hand.T, ".-", color="gray", label="set by hand")
        trade_off.set(title="What the top item earns", xlabel="Click rate", ylabel="Like rate")
        trade_off.legend()
        calibration.axline((0, 0), slope=1, color="gray", linewidth=1)
        for i, task in enumerate(TASKS):
            groups = np.argsort(predicted[..., i], axis=None).reshape(20, -1)
            means = (np.ravel(p[..., i])[groups].mean(1) for p in (predicted, chances))
            calibration.plot(*means, "o", label=task)
        calibration.set(title="Calibration of the heads", xlabel="Predicted", ylabel="True rate")
        calibration.legend()

    print("The like's share of the weight, the reward of each weighting, and predicted / true rate")
    print(*(f"{name:>14}" for name in rows[0]), sep="")
    for row in rows:
        print(*(f"{value:>14.3f}" for value in row.values()), sep="")
    print(f"Saved {args.plot}")
    return rows


if __name__ == "__main__":
    main()
