"""A training loop that resumes from Orbax checkpoints, but only from its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp
from tqdm import tqdm

State = TypeVar("State")


class ForeignCheckpointError(Exception):
    """The folder holds a run with other settings."""


def run_resumably(
    advance: Callable[[State, int], State],
    state: State,
    steps: int,
    folder: Path | None,
    save_every: int,
    settings: dict[str, Any],
) -> State:
    """Applies `advance(state, step)` for each step that `folder` does not hold yet."""

    def progress(done: int) -> tqdm:
        quiet = True if jax.process_index() else None
        return tqdm(range(done, steps), initial=done, total=steps, disable=quiet, leave=False)

    if folder is None:
        for step in progress(0):
            state = jax.block_until_ready(advance(state, step))
        return state

    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        done = manager.latest_step() or 0
        if done:
            saved = manager.restore(done, args=ocp.args.Composite(settings=ocp.args.JsonRestore()))
            check_same(saved["settings"], settings, folder)
            wanted = ocp.args.Composite(state=ocp.args.StandardRestore(state))
            state = manager.restore(done, args=wanted)["state"]
        for step in progress(done):
            state = jax.block_until_ready(advance(state, step))
            if (step + 1) % save_every == 0 or step + 1 == steps:
                contents = ocp.args.Composite(
                    state=ocp.args.StandardSave(state), settings=ocp.args.JsonSave(settings)
                )
                manager.save(step + 1, args=contents)
    return state


def check_same(saved: dict[str, Any], settings: dict[str, Any], folder: Path) -> None:
    differences = [
        f"{name} was {saved.get(name)} and is now {settings.get(name)}"
        for name in sorted(saved | settings)
        if saved.get(name) != settings.get(name)
    ]
    if differences:
        raise ForeignCheckpointError(
            f"{folder} holds a run with other settings ({'; '.join(differences)}); "
            "repeat them, or choose another folder"
        )
