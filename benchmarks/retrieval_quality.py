"""The retrieval study with SL@K as a rival, under the same tuning budget.

python benchmarks/retrieval_quality.py --data FOLDER --widths 64

It takes every option of examples/retrieval_study.py.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

import retrieval_study
from difrank import retrieval
from retriever import TOPN

RIVAL = f"SL@{TOPN}"
SOFTNESS = 12.0  # The weight's temperature over the softmax's; best on MovieLens validation data.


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


def main(argv: Sequence[str] | None = None) -> None:
    losses = {**retrieval_study.LOSSES, RIVAL: Partial(softmax_loss_at_k, softness=SOFTNESS)}
    results = retrieval_study.run(retrieval_study.parse(argv, __doc__), losses)
    table = retrieval_study.tabulate(results, RIVAL)
    print(f"\nThe lift over {RIVAL}:\n{retrieval_study.describe(table[table.loss == 'power'])}")


if __name__ == "__main__":
    main()
