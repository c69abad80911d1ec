"""Trains a two-tower recommender over all of MovieLens' films, on any number of devices and hosts.

After a warm-up with full softmax, one copy goes on with softmax and another with the exact
expected NDCG@10. Both see the same batches.

python examples/two_tower.py [--checkpoints FOLDER]
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

import difrank
from difrank.stats import mean_interval
from retrieval.catalogue import Catalogue, Moments
from retrieval.checkpoints import ForeignCheckpointError, run_resumably

TOPN = 10
LOSSES: dict[str, Callable[..., Array]] = {
    "warm_up": difrank.softmax_loss,
    "softmax": difrank.softmax_loss,
    "exact": functools.partial(difrank.expected_ndcg_loss, topn=TOPN),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides the result. A checkpoint resumes only under the same."""

    warm_up_steps: int = 600
    steps: int = 300
    batch_size: int = 64
    width: int = 32
    warm_up_rate: float = 1e-2
    learning_rate: float = 2e-3
    seed: int = 0


class TwoTowers(nn.Module):
    width: int

    @nn.compact
    def __call__(self, history: Array, genres: Array) -> Array:
        """Scores `[users, films]`."""
        embedding = nn.Embed(len(genres), self.width, embedding_init=nn.initializers.normal(0.1))
        films = embedding.embedding + nn.Dense(self.width, use_bias=False)(genres) / 4
        taste = history @ films / jnp.sqrt(history.sum(-1, keepdims=True))
        users = nn.Dense(self.width)(nn.LayerNorm()(taste))
        return users @ films.T


def place(tree: Any, *axes: str) -> Any:
    """Spreads arrays that every process holds over all devices: by user, or else as copies."""
    sharding = NamedSharding(Mesh(jax.devices(), "users"), PartitionSpec(*axes))
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__),
        jax.device_get(tree),
    )


def train(
    phase: str, params: Any, data: Catalogue, settings: Settings, folder: Path | None, every: int
) -> Any:
    is_warm_up = phase == "warm_up"
    model = TwoTowers(settings.width)
    rate = settings.warm_up_rate if is_warm_up else settings.learning_rate
    optimizer = optax.adamw(rate, weight_decay=0.1)

    # Nothing here knows about devices: the compiler splits the work as the batch is split.
    @jax.jit
    def update(state: Any, batch: Moments) -> Any:
        def loss(params: Any) -> Array:
            scores = model.apply(params, batch.history, data.genres)
            return LOSSES[phase](scores, batch.upcoming, where=batch.unseen)

        params = state["params"]
        updates, moments = optimizer.update(jax.grad(loss)(params), state["optimizer"], params)
        return {"params": optax.apply_updates(params, updates), "optimizer": moments}

    def advance(state: Any, step: int) -> Any:
        # A batch depends on its step alone, so resuming needs no reader's state.
        rng = np.random.default_rng([settings.seed, is_warm_up, step])
        return update(state, place(data.training(settings.batch_size, rng), "users"))

    state = place({"params": params, "optimizer": optimizer.init(params)})
    steps = settings.warm_up_steps if is_warm_up else settings.steps
    state = run_resumably(
        advance, state, steps, folder and folder / phase, every, dataclasses.asdict(settings)
    )
    return jax.device_get(state["params"])


def evaluate(model: TwoTowers, params: Any, genres: NDArray, moments: Moments) -> NDArray:
    scores: Any = jax.jit(model.apply)(params, moments.history, genres)
    where = moments.unseen
    return np.asarray(
        difrank.ndcg_metric(scores, moments.upcoming, where=where, topn=TOPN, reduce_fn=None)
    )


def report(model: TwoTowers, trained: dict[str, Any], data: Catalogue) -> None:
    print(f"NDCG@{TOPN} of {len(data.lengths)} users over {len(data.genres):,} films")
    for split, moments in ("validation", data.validation()), ("test", data.test()):
        ndcg = {name: evaluate(model, each, data.genres, moments) for name, each in trained.items()}
        lead, low, high = mean_interval(ndcg["exact"], baseline=ndcg["softmax"])
        verdict = "ahead" if low > 0 else "behind" if high < 0 else "no detectable difference"
        print(f"{split}:", ", ".join(f"{name} {each.mean():.4f}" for name, each in ndcg.items()))
        print(f"  exact - softmax {lead:+.4f} (95% interval {low:+.4f} to {high:+.4f}): {verdict}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in dataclasses.fields(Settings):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, help="%(default)s")
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to, and resume from")
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--coordinator", help="HOST:PORT of process 0, for several processes")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    return parser


def check_options(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    for name, value in vars(args).items():
        is_index = name in ("seed", "process_id") and value >= 0
        if isinstance(value, int | float) and not (is_index or 0 < value < math.inf):
            parser.error(f"--{name.replace('_', '-')} cannot be {value}")
    if args.process_id >= args.processes:
        parser.error("--process-id counts from 0, and must be below --processes")
    if (args.processes > 1) != bool(args.coordinator):
        parser.error("--coordinator and --processes of 2 or more go together")
    if args.coordinator and not args.coordinator.rpartition(":")[2].isdecimal():
        parser.error(f"--coordinator is {args.coordinator}; expected HOST:PORT")


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Returns the parameters after each phase."""
    parser = make_parser()
    args = parser.parse_args(argv)
    check_options(parser, args)
    settings = Settings(*(getattr(args, field.name) for field in dataclasses.fields(Settings)))
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,  # The default listens on every interface.
        )
    if settings.batch_size % jax.device_count():
        parser.error(f"--batch-size must be a multiple of the {jax.device_count()} devices")

    data, model = Catalogue(), TwoTowers(settings.width)
    history = np.ones((1, len(data.genres)), np.float32)
    initial = jax.jit(model.init)(jax.random.key(settings.seed), history, data.genres)
    run = functools.partial(
        train, data=data, settings=settings, folder=args.checkpoints, every=args.save_every
    )
    try:
        warm = run("warm_up", initial)
        trained = {"warm_up": warm, "softmax": run("softmax", warm), "exact": run("exact", warm)}
    except (ForeignCheckpointError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    if jax.process_index() == 0:
        report(model, trained, data)
    return trained


if __name__ == "__main__":
    main()
