"""The protocol: tune on validation lists, train again with fresh seeds, test once."""

import dataclasses
import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from difrank.stats import mean_interval
from study.evaluation import HeldOut
from study.log import TEST, TRAIN, VALIDATION, Log
from study.training import Settings, Term, Trainer

UNTUNED = {"weight": 1, "score": "logit", "temperature": 1, "policy_head": False}


class Method(NamedTuple):
    """A term to add to BCE, and the values that its settings may take."""

    term: Term
    choices: Mapping[str, Sequence[Any]]

    @property
    def name(self) -> str:
        return self.term.__name__


@dataclasses.dataclass(frozen=True)
class Result:
    """One method on the test lists. `lift`, `low` and `high` are absolute differences of rate."""

    rate: float
    lift: float
    low: float
    high: float
    normalized_cross_entropy: float
    calibration: float
    seconds: float
    settings: Settings


class Study(NamedTuple):
    """The baseline comes first among `methods`. The counts are of what the test rates rest on."""

    log: Log
    methods: dict[str, Result]
    topn: int
    lists: int
    users: int
    positives: int
    seeds: int


def compare(
    log: Log,
    baseline: Method,
    rivals: Sequence[Method],
    *,
    topn: int,
    trials: int,
    seeds: int,
    steps: int,
) -> Study:
    """Gives every method two rounds of `trials`.

    The baseline's first round chooses the optimiser's settings, and counts for all. In the second
    round each rival searches its own settings, and the baseline goes on with its search.
    """
    validation, test = HeldOut(log, VALIDATION, topn), HeldOut(log, TEST, topn)
    trainer = Trainer(log, topn, steps)
    models = 2 * trials + seeds + len(rivals) * (trials + seeds)
    progress = tqdm(total=models, unit="model", leave=False)

    def validate(term: Term, candidates: Sequence[Settings]) -> Iterable[tuple[float, float]]:
        """Each candidate's rate and then, to break ties, its fit. Higher is better."""
        # All trials share one seed, and fill the places that the seeds take later.
        for start in range(0, len(candidates), seeds):
            group = candidates[start : start + seeds]
            runs = trainer.train(term, (group * seeds)[:seeds], [0] * seeds, TRAIN)
            logits, scores = trainer.predict(runs, validation.rows)
            merits = np.stack(
                [validation.rates(scores).mean(axis=1), -validation.fit(logits)[0]], 1
            )
            yield from map(tuple, np.nan_to_num(merits[: len(group)], nan=-np.inf))
            progress.update(len(group))

    results, test_rates, shared = {}, {}, UNTUNED
    for method in (baseline, *rivals):
        progress.set_description(method.name)
        began = time.perf_counter()
        drawn = draw(method.choices, 2 * trials if method is baseline else trials, log.linear)
        candidates = [{**shared, **settings} for settings in drawn]
        merits = list(validate(method.term, candidates))
        best = merits.index(max(merits))
        if method is baseline:
            shared = candidates[merits.index(max(merits[:trials]))]

        runs = trainer.train(
            method.term, [candidates[best]] * seeds, range(1, seeds + 1), VALIDATION
        )
        logits, scores = trainer.predict(runs, test.rows)
        test_rates[method.name] = test.rates(scores)
        progress.update(seeds)
        lift = mean_interval(
            test_rates[method.name],
            baseline=test_rates[baseline.name],
            clusters=test.users,
            comparisons=len(rivals),
        )
        rate, fit = float(test_rates[method.name].mean()), test.fit(logits).mean(axis=1).tolist()
        results[method.name] = Result(rate, *lift, *fit, time.perf_counter() - began, drawn[best])
    progress.close()
    counts = len(test.users), len(np.unique(test.users)), test.positives()
    return Study(log, results, topn, *counts, seeds)


def draw(choices: Mapping[str, Sequence[Any]], count: int, linear: bool) -> list[Settings]:
    """Up to `count` distinct settings, which use the values of each choice about equally often."""
    if linear:
        choices = {**choices, "policy_head": (False,)}
    grid = [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]
    np.random.default_rng(0).shuffle(grid)
    drawn: list[Settings] = []
    while grid and len(drawn) < count:
        repeats = [sum(len(new.items() & old.items()) ** 2 for old in drawn) for new in grid]
        drawn.append(grid.pop(np.argmin(repeats)))
    return drawn
