"""Losses for labelled lists: pointwise, pairwise and listwise."""

from difrank._losses.lambdarank import lambdarank_loss
from difrank._losses.lambdaweights import (
    dcg2_lambdaweight,
    dcg_lambdaweight,
    labeldiff_lambdaweight,
)
from difrank._losses.pairwise import (
    pairwise_hinge_loss,
    pairwise_logistic_loss,
    pairwise_mse_loss,
    pairwise_qr_loss,
    pairwise_soft_zero_one_loss,
)
from difrank._losses.pointwise import ordinal_loss, pointwise_mse_loss, pointwise_sigmoid_loss
from difrank._losses.sequential import listmle_loss, unique_softmax_loss
from difrank._losses.softmax import (
    calibrated_softmax_loss,
    poly1_softmax_loss,
    regression_compatible_loss,
    softmax_loss,
)

__all__ = [
    "calibrated_softmax_loss",
    "dcg2_lambdaweight",
    "dcg_lambdaweight",
    "labeldiff_lambdaweight",
    "lambdarank_loss",
    "listmle_loss",
    "ordinal_loss",
    "pairwise_hinge_loss",
    "pairwise_logistic_loss",
    "pairwise_mse_loss",
    "pairwise_qr_loss",
    "pairwise_soft_zero_one_loss",
    "pointwise_mse_loss",
    "pointwise_sigmoid_loss",
    "poly1_softmax_loss",
    "regression_compatible_loss",
    "softmax_loss",
    "unique_softmax_loss",
]
