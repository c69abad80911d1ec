"""Building blocks for your own losses and metrics."""

from difrank._arrays.pairs import compute_pairs
from difrank._arrays.ranks import (
    approx_cutoff,
    approx_ranks,
    cutoff,
    normalize_probabilities,
    ranks,
)
from difrank._arrays.reductions import safe_reduce
from difrank._losses.pairwise import pairwise_loss

__all__ = [
    "approx_cutoff",
    "approx_ranks",
    "compute_pairs",
    "cutoff",
    "normalize_probabilities",
    "pairwise_loss",
    "ranks",
    "safe_reduce",
]
