"""Does the power loss train a better retriever than softmax cross-entropy?

Each loss tries the same temperatures on validation data, is trained again with its best on all
but the test data, and is judged by NDCG@20 over the whole catalogue. The model is in retriever.py.

python examples/retrieval_study.py                 # MovieLens, offline
python examples/retrieval_study.py --data FOLDER   # train.txt and test.txt, as LightGCN has them
python examples/retrieval_study.py --data FILE     # a table of user ids, item ids and perhaps times
"""

import argparse
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jax.tree_util import Partial
from numpy.typing import NDArray
from tqdm import tqdm

from difrank import retrieval
from difrank.stats import mean_interval
from difrank.study.errors import InputError
from difrank.study.plots import figure
from interactions import SPLITS, Split, load
from retriever import EPOCHS, TOPN, count_steps, fit, judge, popularity

TEMPERATURES = [0.08, 0.125, 0.2, 0.32]


def make_losses(power: float) -> dict[str, Partial]:
    """The power is a leaf of the Partial, so both losses share one compiled step."""
    powers = {"softmax": 0.0, "power": power}
    return {name: Partial(retrieval.power_reward_loss, power=q) for name, q in powers.items()}


def peak(temperatures: Sequence[float], values: Sequence[float]) -> float:
    """The best temperature on the curve through the best trial and its neighbours."""
    first = max(min(np.argmax(values) - 1, len(values) - 3), 0)
    logs, values = np.log(temperatures[first : first + 3]), values[first : first + 3]
    between = np.linspace(logs[0], logs[-1], 41)
    curve = np.polyval(np.polyfit(logs, values, len(logs) - 1), between)
    return round(float(np.exp(between[curve.argmax()])), 4)


class Result(NamedTuple):
    width: int
    loss: str
    temperature: float
    ndcg: NDArray  # [seeds, test users]
    recall: NDArray


def study(
    validation: Split, test: Split, losses: dict[str, Partial], options: argparse.Namespace
) -> Iterator[Result]:
    steps = count_steps(test, options.steps)
    grid = sorted(set(options.temperatures))
    trials = grid if len(grid) > 1 else []
    fits = len(options.widths) * len(losses) * (len(trials) + options.seeds)
    with tqdm(total=fits * steps, desc=f"{fits} fits of {steps} steps", disable=None) as bar:

        def score(split: Split, *settings: Any) -> NDArray:
            return judge(fit(split, *settings, steps, bar.update), split)

        for width, (name, loss) in itertools.product(sorted(set(options.widths)), losses.items()):
            values = [score(validation, loss, width, trial, 0)[0].mean() for trial in trials]
            best = peak(grid, values) if trials else grid[0]
            runs = [score(test, loss, width, best, seed) for seed in range(options.seeds)]
            yield Result(width, name, best, *np.swapaxes(runs, 0, 1))


def tabulate(results: Sequence[Result], baseline: str) -> pd.DataFrame:
    """Each result with its lift over the baseline's NDCG, and a 95% interval, in per cent."""
    baselines = {result.width: result.ndcg for result in results if result.loss == baseline}
    rows = []
    for width, loss, temperature, ndcg, recall in results:
        lift = np.divide(mean_interval(ndcg, baseline=baselines[width]), baselines[width].mean())
        ends = [np.nan] * 3 if loss == baseline else 100 * lift
        rows.append((width, loss, temperature, recall.mean(), ndcg.mean(), *ends))
    columns = ["width", "loss", "temperature", "recall", "ndcg", "lift", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


def describe(table: pd.DataFrame) -> str:
    lines = [f"width  loss     temperature  recall@{TOPN}  NDCG@{TOPN}    lift  95% interval"]
    for row in table.itertuples():
        line = f"{row.width:5}  {row.loss:8} {row.temperature:11.3f} {row.recall:10.4f}"
        line += f" {row.ndcg:8.4f}"
        if not np.isnan(row.lift):
            verdict = "better" if row.low > 0 else "worse" if row.high < 0 else None
            line += f" {row.lift:+6.1f}%  {row.low:+.1f}% to {row.high:+.1f}%"
            line += f": {verdict or 'no detectable difference'}"
        lines.append(line)
    return "\n".join(lines)


def plot(table: pd.DataFrame, path: Path) -> None:
    """The power loss's lift against the width, with a panel for each value of `table.data`."""
    panels = table[table.loss == "power"].groupby("data", sort=False)
    layout = {"size": (2.5 + 2.2 * len(panels), 3.4), "sharex": True, "sharey": True}
    with figure(path, columns=len(panels), squeeze=False, **layout) as (row,):
        row[0].set_ylabel(f"Lift in NDCG@{TOPN} over softmax (%)")
        for axes, (name, rows) in zip(row, panels, strict=True):
            errors = rows.lift - rows.low, rows.high - rows.lift
            axes.axhline(0, color="black", linewidth=0.8)
            axes.errorbar(rows.width, rows.lift, errors, marker="o", capsize=3)
            axes.set_title(name, parse_math=False)
            axes.set(xscale="log", xlabel="Width of the embedding")
            axes.set_xticks(table.width.unique(), table.width.unique())
            axes.minorticks_off()


def parse(argv: Sequence[str] | None, description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, help="a folder, or a CSV or Parquet file (default: MovieLens)")
    for role in ("user", "item", "time"):
        add(f"--{role}", metavar="COLUMN", help=f"the file's {role} column, if its name is unusual")
    add("--split", choices=SPLITS, help="default: time for a file with times, otherwise random")
    add("--holdout", type=float, default=0.2, help="the share held out (default: %(default)s)")
    add("--power", type=float, default=0.3, help="of the power loss (default: %(default)s)")
    add("--widths", type=int, nargs="+", default=[16, 32, 64], help="default: %(default)s")
    add("--temperatures", type=float, nargs="+", default=TEMPERATURES, help="default: %(default)s")
    add("--seeds", type=int, default=3, help="final fits of each loss (default: %(default)s)")
    add("--steps", type=int, help=f"in each fit (default: about {EPOCHS} passes over the users)")
    add("--plot", type=Path, default="retrieval_study.png", help="default: %(default)s")
    add("--csv", type=Path, help="where to save the table")
    options = parser.parse_args(argv)
    for name in ("holdout", "power", "widths", "temperatures", "seeds", "steps"):
        if (value := getattr(options, name)) is not None and not np.min(value) > 0:
            parser.error(f"--{name} must be above 0")
    if options.holdout >= 1:
        parser.error("--holdout must be below 1")
    return options


def read(options: argparse.Namespace) -> tuple[str, Split, Split]:
    try:
        columns = {role: getattr(options, role) for role in ("user", "item", "time")}
        return load(options.data, options.split, options.holdout, **columns)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None


def run(
    title: str,
    validation: Split,
    test: Split,
    losses: dict[str, Partial],
    options: argparse.Namespace,
) -> list[Result]:
    print(f"{title}: {test.catalogue:,} items, {len(test.users):,} test users.")
    results = list(study(validation, test, losses, options))
    table = tabulate(results, "softmax").assign(data=title)
    print(describe(table))
    print(f"Popularity alone gets an NDCG of {popularity(test, min(options.widths)):.4f}.")
    ends = {min(options.temperatures), max(options.temperatures)}
    if len(ends) == 2 and ends & set(table.temperature):
        print("A best temperature is at an end of those tried; widen --temperatures.")
    if options.csv:
        options.csv.parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(options.csv, index=False, float_format="%.7g")
    plot(table, options.plot)
    print(f"Saved {options.plot}")
    return results


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv, __doc__)
    run(*read(options), make_losses(options.power), options)


if __name__ == "__main__":
    main()
