"""`difrank.retrieval` beside the whole score matrix: time, and memory for temporaries."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import difrank
from difrank import retrieval
from timing import ON_ACCELERATOR, Budget, jitted, markdown, shape_name

TOPN = 20
# Lists, items and width. Tune block sizes on the first of each group alone.
SHAPES = [
    (512, 40_960, 64),
    (512, 40_960, 16),
    (100, 123_457, 48),
    (2000, 9066, 128),
    (32, 50_000, 64),
]
ACCELERATOR_SHAPES = [(2048, 1_000_000, 64), (8192, 200_003, 128)]
MILLION = (512, 1_000_000, 64)  # On a CPU, measured for memory alone.


class Batch(NamedTuple):
    queries: Array
    items: Array
    positives: Array
    bias: Array | None = None
    exclude: Array | None = None


def make_batch(lists: int, items: int, width: int, *, histories: bool = False) -> Batch:
    """One positive a list; or a bias and long-tailed histories, half of each to be excluded."""
    rng = np.random.default_rng(0)
    queries, table = (rng.standard_normal((n, width), np.float32) for n in (lists, items))
    batch = Batch(queries * 2 / width**0.5, table, rng.integers(items, size=(lists, 1)))
    if histories:
        lengths = np.clip(rng.lognormal(3, 1, (lists, 1)), 2, 512)
        ids = np.stack([rng.choice(items, 512, replace=False) for _ in lengths])
        ids[np.arange(512) >= lengths] = -1
        bias = rng.standard_normal(items, np.float32)
        batch = batch._replace(positives=ids[:, ::2], exclude=ids[:, 1::2], bias=bias)
    return jax.tree.map(jnp.asarray, batch)


def whole_matrix(batch: Batch) -> Array:
    scores = batch.queries @ batch.items.T
    if batch.exclude is None:
        return scores
    lists = jnp.arange(len(scores))[:, None]
    excluded = (scores + batch.bias[None]).at[lists, batch.exclude]
    return excluded.set(-jnp.inf, mode="drop", wrap_negative_indices=False)


def optax_softmax(batch: Batch) -> Array:
    scores = whole_matrix(batch)
    if batch.exclude is None:
        return optax.softmax_cross_entropy_with_integer_labels(scores, batch.positives[:, 0]).mean()
    # For several positives Optax wants dense labels. Gathering them is its faster equivalent.
    losses = jax.nn.logsumexp(scores, -1, keepdims=True)
    losses -= jnp.take_along_axis(scores, batch.positives, -1)
    return jnp.where(batch.positives >= 0, losses, 0).sum(-1).mean()


def power_loss(batch: Batch, topn: int = 1) -> Array:
    return retrieval.power_reward_loss(**batch._asdict(), rank_weights=difrank.dcg_weights(topn))


def with_gradient(loss: Callable[[Batch], Array]) -> Callable[[Batch], Any]:
    def run(batch: Batch) -> Any:
        learned = {"queries": batch.queries, "items": batch.items, "bias": batch.bias}
        return jax.value_and_grad(lambda learned: loss(batch._replace(**learned)))(learned)

    return run


def search(batch: Batch) -> Any:
    return retrieval.top_k(*batch[:2], topn=TOPN, bias=batch.bias, exclude=batch.exclude)


def lax_top_k(batch: Batch) -> Any:
    return jax.lax.top_k(whole_matrix(batch), TOPN)


FUNCTIONS = {
    "Loss, top rank": with_gradient(power_loss),
    "Loss, top 20": with_gradient(functools.partial(power_loss, topn=TOPN)),
    "Search, top 20": search,
    "Optax": with_gradient(optax_softmax),
    "lax.top_k": lax_top_k,
}
RIVALS = {"Loss, top rank": "Optax", "Loss, top 20": "Optax", "Search, top 20": "lax.top_k"}


def prepare(shape: tuple[int, int, int], histories: bool = False) -> tuple[dict, dict]:
    """Each function's program, and its working memory once that is known."""
    batch = make_batch(*shape, histories=histories)
    runs = {name: jitted(function, batch) for name, function in FUNCTIONS.items()}
    return runs, {name: run.temporary_mebibytes() for name, run in runs.items()}


def rows(budget: Budget) -> Iterator[list[Any]]:
    shapes = [SHAPES[0], *ACCELERATOR_SHAPES] if ON_ACCELERATOR else SHAPES
    cases = [*((shape, False) for shape in shapes), (SHAPES[0], True)]
    prepared = {case: prepare(*case) for case in budget.pick(cases, cases[:1])}
    for (shape, histories), (runs, memory) in prepared.items():
        times = budget.milliseconds(runs)
        for ours, theirs in RIVALS.items():
            work = ours + ", with histories" * histories
            speed = times[ours], times[theirs], times[theirs] / times[ours]
            sizes = memory[ours].result(), memory[theirs].result()
            yield [work, shape_name(shape), theirs, *speed, *sizes]
    if not (ON_ACCELERATOR or budget.quick):
        _, memory = prepare(MILLION)
        for ours, theirs in RIVALS.items():
            sizes = memory[ours].result(), memory[theirs].result()
            yield [ours, shape_name(MILLION), theirs, "", "", "", *sizes]


def run(budget: Budget, output: Path) -> str:
    shape = shape_name(["Lists", "items", "width"])
    header = ["Work", shape, "Beside", "ms", "Its ms", "Ratio", "MiB", "Its MiB"]
    return markdown(header, rows(budget))
