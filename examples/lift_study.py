"""Does a model get better at a task when it is trained on the task's rate among the items it shows?

Trains one model with binary cross-entropy (BCE) alone and with each term below added to it, tunes
all alike on validation lists, and compares them on test lists. See docs/lift-study.md.
"""

import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

import difrank
from study import report
from study.experiment import Method, compare
from study.log import InputError
from study.options import load_log, parse_options
from study.training import Batch


def bce(b: Batch) -> Array:
    """The baseline adds more of the same, so that it too can put a policy head to use."""
    return difrank.pointwise_sigmoid_loss(b.logits, b.labels, weights=b.weights, where=b.where)


def pointwise(b: Batch) -> Array:
    """Raises p for items that beat the overall rate, with no regard for the rest of the list."""
    return difrank.pointwise_reinforce_loss(b.logits, b.rewards, where=b.where)


def reinforce(b: Batch) -> Array:
    """Draws a slate, and learns from the rewards of only the items in it."""
    slate = difrank.sample_slate(b.key, b.scores, size=b.topn, where=b.where)
    # Less the list's mean: that changes no expected gradient, and removes much of the noise.
    advantages = b.rewards - b.rewards.mean(axis=-1, where=b.where, keepdims=True)
    rewards = jnp.take_along_axis(advantages, slate, axis=-1) / b.topn
    return difrank.reinforce_loss(b.scores, slate, rewards, baseline=0.0, where=b.where)


def gumbel(b: Batch) -> Array:
    """Differentiates through a soft pick of the top item."""
    return -difrank.gumbel_expected_reward(
        b.key, b.scores, b.rewards, temperature=0.5, where=b.where
    )


def exact(b: Batch) -> Array:
    """The expected rate among the top items, with no sampling."""
    top = jnp.full(b.topn, 1 / b.topn)
    return difrank.expected_reward_loss(b.scores, b.rewards, rank_weights=top, where=b.where)


def calibrated_softmax(b: Batch) -> Array:
    """A listwise competitor whose optimum is calibrated. Its scores are log rates."""
    log_p = jax.nn.log_sigmoid(b.logits)
    return difrank.calibrated_softmax_loss(log_p, b.labels, weights=b.weights, where=b.where)


def regression_compatible(b: Batch) -> Array:
    """A listwise competitor with the same optimum as BCE."""
    return difrank.regression_compatible_loss(b.logits, b.labels, weights=b.weights, where=b.where)


# What is tuned for each term. The baseline spends as many trials on the optimiser.
REWARD = {"weight": (0.1, 0.3, 1, 3, 10, 30), "policy_head": (False, True)}
POLICY = {**REWARD, "score": ("logit", "log p", "p"), "temperature": (0.1, 0.3, 1)}
LISTWISE = {**REWARD, "weight": (0.01, 0.03, 0.1, 0.3, 1, 3)}
OPTIMISER = {
    "learning_rate": (0.001, 0.003, 0.01, 0.03),
    "weight_decay": (0.01, 0.1, 0.3, 1),
    "policy_head": (False, True),
}

BASELINE = Method(bce, OPTIMISER)
RIVALS = (
    Method(pointwise, REWARD),
    Method(reinforce, POLICY),
    Method(gumbel, POLICY),
    Method(exact, POLICY),
    Method(calibrated_softmax, LISTWISE),
    Method(regression_compatible, LISTWISE),
)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        options = parse_options(argv, __doc__, [rival.name for rival in RIVALS])
        log = load_log(options)
        print(report.describe(log), flush=True)
        rivals = [rival for rival in RIVALS if rival.name in options.methods]
        budget = {"trials": options.trials, "seeds": options.seeds, "steps": options.steps}
        study = compare(log, BASELINE, rivals, topn=options.topn or log.topn, **budget)
        print(report.table(study), report.verdict(study), sep="\n\n")
        report.save(study, options.plot, options.json)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
