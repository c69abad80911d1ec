"""Ranking metrics, exact under ties, and metrics of calibration."""

from difrank._metrics.calibration import calibration_ratio_metric, normalized_cross_entropy_metric
from difrank._metrics.cascade import err_metric, hit_rate_metric, mrr_metric
from difrank._metrics.dcg import dcg_metric, ndcg_metric
from difrank._metrics.pair_accuracy import opa_metric
from difrank._metrics.precision import ap_metric, precision_metric, recall_metric

__all__ = [
    "ap_metric",
    "calibration_ratio_metric",
    "dcg_metric",
    "err_metric",
    "hit_rate_metric",
    "mrr_metric",
    "ndcg_metric",
    "normalized_cross_entropy_metric",
    "opa_metric",
    "precision_metric",
    "recall_metric",
]
