"""The study as a table, a verdict, a plot and JSON."""

import dataclasses
import json
import math
from pathlib import Path

import numpy as np

from common.plots import COLORS, figure
from study.experiment import Result, Study
from study.log import Log

# With fewer test users, or fewer positive outcomes among them, a t interval cannot be trusted.
MIN_USERS, MIN_POSITIVES = 50, 30
MAX_DRIFT = 0.02


def describe(log: Log) -> str:
    train, validation, test = np.bincount(log.parts)
    measured = (
        "Without propensities, this measures re-ranking of the logged items only."
        if log.propensities is None
        else "Outcomes are weighted by 1 / propensity. Items absent from the file are not ranked."
    )
    return "\n".join(
        [
            f"{log.title}: {train:,} training rows, {validation:,} validation, {test:,} test.",
            *log.notes,
            f"Tasks: {', '.join(log.tasks)}. Lists are ranked and judged by {log.tasks[0]}.",
            f"{measured}\n",
        ]
    )


def table(study: Study) -> str:
    header = ("method", "rate", "lift", "95% interval", "NCE", "calibration", "seconds")
    rows = [header]
    for name, r in study.methods.items():
        lift = (f"{r.lift:+.4f}", f"[{r.low:+.4f}, {r.high:+.4f}]") if len(rows) > 1 else ("", "")
        fit = (f"{r.normalized_cross_entropy:.4f}", f"{r.calibration:.3f}")
        rows.append((name, f"{r.rate:.4f}", *lift, *fit, f"{r.seconds:.1f}"))
    users = f" of {study.users:,} users" if study.log.unit == "users" else ""
    return "\n".join(
        [
            f"Rate of {study.log.tasks[0]} in the top {study.topn}, over the {study.lists:,} "
            f"longer test lists{users}:\n",
            *("{:<22}{:>7}{:>9}{:>20}{:>8}{:>13}{:>9}".format(*row) for row in rows),
            f"\nIntervals are paired over {study.log.unit} and {study.seeds} seeds, and allow for "
            f"the number of comparisons ({len(rows) - 2}).",
            "NCE is normalized cross-entropy (lower is better). Calibration is predicted/observed.",
            "\nChosen on validation lists:",
            *(f"  {name:<23}{_settings(r)}" for name, r in study.methods.items()),
        ]
    )


def verdict(study: Study) -> str:
    (_, bce), *rivals = study.methods.items()
    if study.users < MIN_USERS or study.positives < MIN_POSITIVES:
        return (
            f"Verdict: too few lists to conclude anything. The test rests on {study.users} "
            f"{study.log.unit} and {study.positives} effective positives; it needs {MIN_USERS} and "
            f"{MIN_POSITIVES}."
        )
    if failed := [name for name, r in study.methods.items() if not math.isfinite(r.high)]:
        return f"Verdict: none, since {', '.join(failed)} gave no finite result."
    better = sorted(((n, r) for n, r in rivals if r.low > 0), key=lambda pair: -pair[1].lift)
    if better:
        lines = ["Verdict: better than BCE alone:"]
        lines += [f"  {name} by {_gain(result, bce)}" for name, result in better]
    else:
        lines = [
            "Verdict: no detectable lift over BCE alone. The highest interval ends at "
            f"{max(r.high for _, r in rivals):+.4f}."
        ]
    if worse := [name for name, r in rivals if r.high < 0]:
        lines.append(f"Worse than BCE alone: {', '.join(worse)}.")
    return "\n".join(lines)


def save(study: Study, plot: Path, json_path: Path | None) -> None:
    if json_path:
        figures = {
            "data": study.log.title,
            "task": study.log.tasks[0],
            **{name: getattr(study, name) for name in ("topn", "lists", "users", "seeds")},
            "verdict": verdict(study),
            "methods": {
                name: {key: _finite(value) for key, value in dataclasses.asdict(result).items()}
                for name, result in study.methods.items()
            },
        }
        json_path.write_text(json.dumps(figures, indent=2) + "\n")
    _plot(study, plot)
    print(f"\nSaved {' and '.join(str(path) for path in (plot, json_path) if path)}.")


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _settings(result: Result) -> str:
    words = {True: "policy head", False: "no policy head"}
    return ", ".join(
        words[value] if name == "policy_head" else f"{name.replace('_', ' ')} {value}"
        for name, value in result.settings.items()
    )


def _gain(result: Result, bce: Result) -> str:
    relative = f" ({result.lift / bce.rate:+.1%})" if bce.rate else ""
    drift = result.calibration / bce.calibration - 1
    level = f"within {MAX_DRIFT:.0%} of" if abs(drift) <= MAX_DRIFT else f"{drift:+.0%} from"
    return f"{result.lift:+.4f}{relative}, with calibration {level} BCE's"


def _plot(study: Study, path: Path) -> None:
    (_, bce), *rivals = study.methods.items()
    with figure(path, columns=2, size=(9, 3.8), sharey=True, width_ratios=(2, 1)) as (lift, level):
        for name, r in rivals:
            color = COLORS[2] if r.low > 0 else COLORS[1] if r.high < 0 else COLORS[0]
            lift.plot([r.low, r.high], [name, name], color=color, linewidth=2)
            lift.plot(r.lift, name, "o", color=color)
            level.plot(r.calibration, name, "o", color=color)
        lift.axvline(0, color="black", linewidth=1)
        lift.set_xlabel(f"lift over BCE's rate of {bce.rate:.4f}, with 95% intervals")
        lift.locator_params(axis="x", nbins=6)
        lift.invert_yaxis()
        band = bce.calibration * (1 - MAX_DRIFT), bce.calibration * (1 + MAX_DRIFT)
        level.axvspan(*band, color="black", alpha=0.07, linewidth=0)
        level.axvline(bce.calibration, color="black", linewidth=1)
        level.set_xlabel(f"calibration (band: BCE's ±{MAX_DRIFT:.0%})")
        title = f"{study.log.title}: {study.log.tasks[0]} in the top {study.topn}"
        lift.figure.suptitle(title, parse_math=False)
