"""Trains a neural ranker on LETOR files, or on MovieLens, and reports NDCG@10.

python examples/learning_to_rank.py --train F --valid F --test F --predictions OUT
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from difrank.stats import mean_interval
from ltr.datasets import add_file_arguments, load_splits
from ltr.features import prepare
from ltr.losses import LOSSES
from ltr.training import Settings, fit, ndcg_per_query


def parse(argv: Sequence[str] | None) -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    add_file_arguments(parser)
    parser.add_argument("--predictions", type=Path, help="gets a score per test row, in file order")
    parser.add_argument(
        "--loss", choices=LOSSES, default="blend", metavar="NAME", help="one of %(choices)s"
    )
    parser.add_argument("--members", type=int, default=Settings.members, help="ensemble size")
    parser.add_argument("--epochs", type=int, default=Settings.epochs, help="at most this many")
    parser.add_argument("--seed", type=int, default=Settings.seed)
    args = parser.parse_args(argv)
    if min(args.members, args.epochs) < 1 or args.seed < 0:
        parser.error("--members and --epochs must be at least 1, and --seed at least 0")
    return parser, args


def check_output(path: Path, inputs: list[Path | None]) -> None:
    """Fails before training rather than after it."""
    if path.exists() and any(file and path.samefile(file) for file in inputs):
        raise ValueError(f"--predictions {path} is an input file; choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.open("a").close()


def main(argv: Sequence[str] | None = None) -> None:
    parser, args = parse(argv)
    try:
        train, valid, test = prepare(*load_splits(args.train, args.valid, args.test))
        if args.predictions:
            check_output(args.predictions, [args.train, args.valid, args.test])
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")

    settings = Settings(LOSSES[args.loss], args.members, epochs=args.epochs, seed=args.seed)
    predict = fit(train, valid, settings)
    scores = predict(test)
    if args.predictions:
        np.savetxt(args.predictions, scores, fmt="%.9g")

    print(f"Validation NDCG@10: {ndcg_per_query(predict(valid), valid).mean():.4f}")
    per_query = ndcg_per_query(scores, test)
    ndcg, low, high = np.clip(mean_interval(per_query), 0, 1)
    print(
        f"Test NDCG@10: {ndcg:.4f} (95% interval {low:.4f} to {high:.4f}, {len(per_query)} queries)"
    )


if __name__ == "__main__":
    main()
