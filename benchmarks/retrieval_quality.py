"""The retrieval study with SL@K as a rival, which also gets to tune its second setting.

python benchmarks/retrieval_quality.py --data FOLDER --widths 64

It takes every option of examples/retrieval_study.py.
"""

import argparse
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

import retrieval_study
from difrank import retrieval
from interactions import Split
from retriever import TOPN, count_steps, fit, judge

RIVAL = f"SL@{TOPN}"
SOFTNESSES = [8.0, 16.0, 32.0]  # The weight's temperature over the softmax's.


def softmax_loss_at_k(
    queries: Array, items: Array, positives: Array, *, bias: Array, exclude: Array, softness: float
) -> Array:
    """SL@K (Yang et al., 2025; https://arxiv.org/abs/2508.05673).

    Each positive's cross-entropy is weighed by a sigmoid of its lead over the K-th best score. As
    in the authors' code, the gradient passes through the weight but not through that score. They
    sample the negatives, and refresh the score now and then; here both are exact at every step.
    """
    options = {"bias": bias, "exclude": exclude}
    threshold = retrieval.top_k(queries, items, topn=TOPN, **options)[0][:, -1:]
    rows = jnp.where(positives >= 0, positives, len(items))  # Padding takes no gradient.
    vectors, offsets = (table.at[rows].get(fill_value=0) for table in (items, bias))
    scores = jnp.sum(queries[:, None] * vectors, axis=-1) + offsets
    weights = jax.nn.sigmoid((scores - threshold) / softness)
    return retrieval.power_reward_loss(
        queries, items, positives, power=0.0, rewards=weights, **options
    )


def tuned_rival(validation: Split, steps: int, options: argparse.Namespace) -> Partial:
    """SL@K with the softness that does best at any temperature, at the smallest width."""

    def ndcg(trial: tuple[float, float]) -> float:
        loss = Partial(softmax_loss_at_k, softness=trial[0])
        params = fit(validation, loss, min(options.widths), trial[1], steps=steps)
        return judge(params, validation)[0].mean()

    softness, _ = max(itertools.product(SOFTNESSES, options.temperatures), key=ndcg)
    print(f"The best softness of {SOFTNESSES} is {softness}.")
    return Partial(softmax_loss_at_k, softness=softness)


def main(argv: Sequence[str] | None = None) -> None:
    options = retrieval_study.parse(argv, __doc__)
    title, validation, test = retrieval_study.read(options)
    losses = retrieval_study.make_losses(options.power)
    losses[RIVAL] = tuned_rival(validation, count_steps(test, options.steps), options)
    results = retrieval_study.run(title, validation, test, losses, options)
    table = retrieval_study.tabulate(results, RIVAL)
    print(f"\nThe lift over {RIVAL}:\n{retrieval_study.describe(table[table.loss == 'power'])}")


if __name__ == "__main__":
    main()
