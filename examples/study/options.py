"""The command line, and the source of data that it names."""

import argparse
import csv
from collections.abc import Callable, Sequence
from pathlib import Path

from study import kuairand, movielens, own_log, synthetic
from study.log import InputError, Log
from study.table import canonical

ONE_COLUMN = {
    "list": "the id that the items of one list share",
    "time": "split by this number or ISO time",
    "user": "intervals are over these ids; so is the split, without --time",
    "propensity": "the chance that the row was shown",
}
MANY_COLUMNS = {
    "features": "default: every column with no other role",
    "categorical": "numbers that are codes",
    "drop": "columns not to use",
    "keep": "columns to use although they nearly determine a task",
}


def parse_options(
    argv: Sequence[str] | None, description: str, methods: Sequence[str]
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    several = {"nargs": "+", "action": "extend", "type": canonical, "metavar": "COLUMN"}
    sources = "movielens (default), synthetic, kuairand FOLDER, or a CSV, TSV or Parquet file"
    add("--data", nargs="+", default=["movielens"], metavar="SOURCE", help=sources)
    add("--task", default=[], help="0/1 outcomes; lists are ranked by the first", **several)
    add("--topn", type=_between(1, 128), help="items shown a list (default: 3; 1 on KuaiRand)")
    add("--plot", type=Path, default=Path("lift_study.png"), help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")

    add = parser.add_argument_group("your own log").add_argument
    for name, meaning in ONE_COLUMN.items():
        add(f"--{name}", type=canonical, metavar="COLUMN", help=meaning)
    for name, meaning in MANY_COLUMNS.items():
        add(f"--{name}", default=[], help=meaning, **several)

    add = parser.add_argument_group("effort").add_argument
    add(
        "--methods", nargs="+", choices=methods, default=methods, metavar="NAME", help="%(choices)s"
    )
    add("--trials", type=_between(1, 1000), default=12, help="a round of tuning (%(default)s)")
    add("--seeds", type=_between(2, 64), default=6, help="models tested a method (%(default)s)")
    add("--steps", type=_between(1, 10**6), default=400, help="more on a large log (%(default)s)")

    options = parser.parse_args(argv)
    options.task = list(dict.fromkeys(options.task))
    for name in MANY_COLUMNS:  # "a,b" is "a b"; a name that holds a comma goes in double quotes.
        cells = (cell for row in csv.reader(getattr(options, name)) for cell in row)
        setattr(options, name, list(map(canonical, cells)))
    _check_outputs(options)
    return options


def load_log(options: argparse.Namespace) -> Log:
    source, *paths = options.data
    built_in = {"movielens": movielens, "kuairand": kuairand, "synthetic": synthetic}
    module = built_in.get(source.lower())
    if len(paths) != (module is kuairand):
        raise InputError("--data takes movielens, synthetic, kuairand FOLDER, or one file")
    if module is None:
        if not (options.list and options.task):
            raise InputError(
                f"a log needs --list COLUMN and --task COLUMN; {source!r} is not one of the "
                f"built-in {', '.join(built_in)}"
            )
        return own_log.load(Path(source), options)

    if given := [name for name in (*ONE_COLUMN, *MANY_COLUMNS) if getattr(options, name)]:
        raise InputError(f"--{given[0]} is for your own log; add --data FILE")
    if unknown := [task for task in options.task if task not in module.TASKS]:
        raise InputError(f"{source} has no task {unknown[0]!r}; it has {', '.join(module.TASKS)}")
    tasks = list(dict.fromkeys([*options.task, *list(module.TASKS)[:2]]))
    return module.load(*map(Path, paths), tasks)


def _between(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"expected {least} to {most}, got {text}")
        return int(text)

    return integer


def _check_outputs(options: argparse.Namespace) -> None:
    """Fails before the training rather than after it, and never lets an output replace the log."""
    if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot {options.plot} must end in .png, .svg or .pdf")
    if options.json and options.json.suffix.lower() != ".json":
        raise InputError(f"--json {options.json} must end in .json")
    source = Path(options.data[-1])
    for path in filter(None, (options.plot, options.json)):
        if path.is_dir() or (path.exists() and source.exists() and path.samefile(source)):
            raise InputError(f"cannot write to {path}: it is a folder, or the log itself")
        path.parent.mkdir(parents=True, exist_ok=True)
