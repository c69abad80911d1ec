"""Differentiable ranking in JAX."""

from difrank import data, stats
from difrank._arrays.reductions import sharded_mean
from difrank._combinators.combine import combine
from difrank._estimators.exact import expected_reward, expected_reward_loss
from difrank._estimators.reinforce import pointwise_reinforce_loss, reinforce_loss
from difrank._estimators.relaxed import gumbel_expected_reward
from difrank._policy.exposure import dcg_weights, exposure, rank_probs, selection_probs
from difrank._policy.gumbel import gumbel_softmax
from difrank._policy.slates import sample_slate, slate_log_prob
from difrank._policy.softmax import entropy, kl_divergence

__all__ = [
    "combine",
    "data",
    "dcg_weights",
    "entropy",
    "expected_reward",
    "expected_reward_loss",
    "exposure",
    "gumbel_expected_reward",
    "gumbel_softmax",
    "kl_divergence",
    "pointwise_reinforce_loss",
    "rank_probs",
    "reinforce_loss",
    "sample_slate",
    "selection_probs",
    "sharded_mean",
    "slate_log_prob",
    "stats",
]
