"""The catalogue of public functions, and sample inputs for them. A new function needs one row.

A loss or metric of `(scores, labels)` goes in `CATALOG`, a function that takes a key in
`WITH_NOISE`, and any other in `ON_POLICY`. The tests of conventions, the tests of lowering and the
benchmarks then cover it.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import difrank

TOPN = 10
WEIGHTS = 1 / np.log2(np.arange(TOPN, dtype=np.float32) + 2)


class Case(NamedTuple):
    """Everything that a call may need. The last three describe a logged slate."""

    scores: Array
    labels: Array
    where: Array | None
    key: Array
    slate: Array
    rewards: Array
    propensities: Array


def make_case(
    shape: tuple[int, ...],
    *,
    spread: float = 1,
    padding: float = 0,
    size: int = TOPN,
    seed: int = 0,
) -> Case:
    """Normal scores, labels from 0 to 2, and a `padding` share of masked slots."""
    rng = np.random.default_rng(seed)
    order = np.argsort(rng.random(shape), axis=-1)
    real = round(shape[-1] * (1 - padding))
    slate = np.where(np.arange(shape[-1]) < real, order, -1)[..., :size]
    return Case(
        jnp.asarray(spread * rng.normal(size=shape), jnp.float32),
        jnp.asarray(rng.integers(3, size=shape), jnp.float32),
        jnp.asarray(np.argsort(order, axis=-1) < real) if padding else None,
        jax.random.key(seed),
        jnp.asarray(slate, jnp.int32),
        jnp.asarray(rng.integers(2, size=slate.shape), jnp.float32),
        jnp.asarray(rng.uniform(0.01, 0.1, shape[:-1]), jnp.float32),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One function with fixed options. Which keywords it has is read from its signature.

    Attributes:
        name: Its public name.
        options: Keywords that every call gets.
        transform: The public name of a transformation to apply first.
        per: What the unreduced result has one value for: "list", "item" or "pair".
        smooth: Whether it has a gradient to follow.
        hides: Whether an item scored -inf is never shown.
        by_row_length: Whether it is proportional to the number of real items in a row.
        tolerance: Relative error allowed between two evaluations of the same thing.
    """

    name: str
    options: dict = dataclasses.field(default_factory=dict)
    transform: str | None = None
    per: str = "list"
    smooth: bool = True
    hides: bool = False
    by_row_length: bool = False
    tolerance: float = 2e-5

    @functools.cached_property
    def function(self):
        function = getattr(difrank, self.name)
        if self.transform:
            function = getattr(difrank, self.transform)(function)
        return functools.partial(function, **self.options)

    def takes(self, keyword):
        return keyword in inspect.signature(self.function).parameters

    def __str__(self):
        return "-".join(filter(None, [self.transform, self.name, *self.options]))


_metric = functools.partial(Entry, smooth=False, hides=True)

CATALOG = [
    Entry("pointwise_mse_loss", per="item"),
    Entry("pointwise_sigmoid_loss", per="item"),
    Entry("ordinal_loss", {"thresholds": np.array([0.5, 1.5, 2.5])}, per="item"),
    Entry("pairwise_hinge_loss", per="pair"),
    Entry("pairwise_logistic_loss", per="pair"),
    Entry("pairwise_mse_loss", per="pair"),
    Entry("pairwise_qr_loss", per="pair"),
    Entry("pairwise_soft_zero_one_loss", per="pair"),
    Entry(
        "pairwise_logistic_loss",
        {"lambdaweight_fn": difrank.dcg2_lambdaweight},
        per="pair",
        by_row_length=True,
    ),
    Entry("lambdarank_loss", {"topn": 3, "normalize": True}, per="pair", by_row_length=True),
    Entry("softmax_loss"),
    Entry("poly1_softmax_loss"),
    Entry("calibrated_softmax_loss"),
    Entry("regression_compatible_loss"),
    Entry("unique_softmax_loss"),
    Entry("listmle_loss"),
    Entry("spearman_loss"),
    Entry("ndcg_metric", {"topn": 3}, transform="approx_t12n", hides=True),
    Entry("neural_ndcg_loss", {"topn": 3}, hides=True),
    *(
        Entry(f"expected_{name}_loss", {"topn": 3}, hides=True, tolerance=2e-3)
        for name in ("dcg", "ndcg", "precision", "recall")
    ),
    Entry("exposure_fairness_loss", tolerance=2e-3),
    Entry("ap_metric", transform="bound_t12n", hides=True),
    _metric("ap_metric", {"topn": 3}),
    _metric("dcg_metric"),
    _metric("err_metric", {"topn": 3}),
    _metric("hit_rate_metric", {"topn": 1}),
    _metric("mrr_metric"),
    _metric("ndcg_metric", {"topn": 3}),
    _metric("precision_metric", {"topn": 3}),
    _metric("recall_metric", {"topn": 3}),
    Entry("opa_metric", smooth=False),
    Entry("normalized_cross_entropy_metric"),
    Entry("calibration_ratio_metric"),
]


def _bind(function: Callable[..., Any], *fields: str, **fixed: Any) -> Callable[..., Any]:
    """Calls `function` on some fields of a case, with those of the options that it takes."""
    keywords = inspect.signature(function).parameters

    def call(case: Case, **options: Any) -> Any:
        options = {"where": case.where, "propensities": case.propensities, **options}
        taken = {name: value for name, value in options.items() if name in keywords}
        return function(*(getattr(case, field) for field in fields), **taken, **fixed)

    return call


def _calls_on_labels() -> dict[str, Callable[..., Any]]:
    calls = {}
    for name in difrank.__all__:
        function = getattr(difrank, name)
        keywords = inspect.signature(function).parameters if callable(function) else {}
        if list(keywords)[1:2] == ["labels"]:
            typical = {"topn": TOPN, "rank_weights": WEIGHTS, "thresholds": np.array([0.5, 1.5])}
            options = {option: value for option, value in typical.items() if option in keywords}
            calls[name] = _bind(function, "scores", "labels", **options)
    return calls


def _debiased_clicks(case: Case, **options: Any) -> Array:
    loss = _bind(difrank.debiased_click_loss, "scores", "labels", "rewards", rank_weights=WEIGHTS)
    return loss(case._replace(rewards=1 / (1 + case.labels)), **options)


def _observed_items(case: Case, **options: Any) -> Array:
    known = {"observed": case.labels > 0, "predicted_rewards": case.labels / 4}
    return _debiased_clicks(case, **known, **options)


def _of_rollouts(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call` on four rollouts of each list, each of two slots of the logged slate."""

    def of_case(case: Case, **options: Any) -> Any:
        slates, rewards = (
            jnp.stack([jnp.roll(slots, turn, -1)[..., :2] for turn in range(4)], -2)
            for slots in (case.slate, case.rewards)
        )
        chances = jnp.stack([case.propensities] * 4, -1)
        return call(case._replace(slate=slates, rewards=rewards, propensities=chances), **options)

    return of_case


def _constrained(case: Case, **options: Any) -> Array:
    def loss(case: Case) -> Array:
        return ON_POLICY["expected_reward"](case, **options)

    def slack(case: Case) -> Array:
        return ON_POLICY["entropy"](case, **options) - 1

    return difrank.constrain(loss, entropy=slack)({"entropy": 1.0}, case)[0]


_SHOWN = "scores", "slate", "rewards"
_SAMPLED = "key", "scores", "labels"
_NDCG = functools.partial(difrank.ndcg_metric, topn=TOPN)

ON_POLICY: dict[str, Callable[..., Any]] = {
    "selection_probs": _bind(difrank.selection_probs, "scores", topn=3),
    "rank_probs": _bind(difrank.rank_probs, "scores", topn=3),
    "exposure": _bind(difrank.exposure, "scores", rank_weights=WEIGHTS),
    "slate_log_prob": _bind(difrank.slate_log_prob, "scores", "slate"),
    "entropy": _bind(difrank.entropy, "scores"),
    "kl_divergence": _bind(difrank.kl_divergence, "scores", "labels"),
    "relaxed_ranks": _bind(difrank.relaxed_ranks, "scores"),
    "relaxed_top_k": _bind(difrank.relaxed_top_k, "scores", topn=TOPN),
    "relaxed_top_k, Laplace": _bind(difrank.relaxed_top_k, "scores", topn=3, kernel="laplace"),
    "relaxed_ranks, Laplace": _bind(difrank.relaxed_ranks, "scores", kernel="laplace"),
    "relaxed_sort": _bind(difrank.relaxed_sort, "scores"),
    "relaxed_quantile": _bind(difrank.relaxed_quantile, "scores", q=0.3),
    "neural_sort": _bind(difrank.neural_sort, "scores", topn=TOPN),
    "reward_metric": _bind(difrank.reward_metric, "scores", "labels", rank_weights=WEIGHTS),
    "expected_reward": _bind(difrank.expected_reward, "scores", "labels"),
    "expected_reward_loss": _bind(
        difrank.expected_reward_loss, "scores", "labels", rank_weights=WEIGHTS
    ),
    "power_reward_loss": _bind(difrank.power_reward_loss, "scores", "labels"),
    "power_reward_loss, top 10": _bind(
        difrank.power_reward_loss, "scores", "labels", rank_weights=WEIGHTS
    ),
    "reinforce_loss": _bind(difrank.reinforce_loss, *_SHOWN),
    "reinforce_loss, self-normalised": _bind(difrank.reinforce_loss, *_SHOWN, self_normalize=True),
    "pointwise_reinforce_loss": _bind(difrank.pointwise_reinforce_loss, "scores", "labels"),
    "doubly_robust_loss": _bind(difrank.doubly_robust_loss, *_SHOWN, "labels"),
    "clipped_slate_loss": _bind(difrank.clipped_slate_loss, *_SHOWN),
    "debiased_click_loss": _debiased_clicks,
    "debiased_click_loss, observed": _observed_items,
    "reinforce_loss, rollouts": _of_rollouts(_bind(difrank.reinforce_loss, *_SHOWN)),
    "clipped_slate_loss, rollouts": _of_rollouts(_bind(difrank.clipped_slate_loss, *_SHOWN)),
    "constrain": _constrained,
}
WITH_NOISE: dict[str, Callable[..., Any]] = {
    "sample_slate": _bind(difrank.sample_slate, "key", "scores", size=TOPN),
    "gumbel_softmax": _bind(difrank.gumbel_softmax, "key", "scores"),
    "gumbel_expected_reward": _bind(difrank.gumbel_expected_reward, *_SAMPLED),
    "pl_rank_loss": _bind(difrank.pl_rank_loss, *_SAMPLED, rank_weights=WEIGHTS),
    "score_function": _bind(difrank.score_function(_NDCG, topn=TOPN), *_SAMPLED),
    "reparameterize": _bind(difrank.reparameterize(_NDCG), *_SAMPLED),
}
EVERY_CALL = _calls_on_labels() | ON_POLICY | WITH_NOISE


def with_gradient(call: Callable[..., Array]) -> Callable[[Case], tuple[Array, Array | None]]:
    """The call's result, and the gradient by the scores of a sum of it that no symmetry cancels."""

    def run(case: Case) -> tuple[Array, Array | None]:
        result, pull_back = jax.vjp(lambda s: call(case._replace(scores=s)), case.scores)
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return result, None
        weights = (
            jnp.cos(jnp.nan_to_num(result, posinf=0)) if result.ndim else jnp.ones_like(result)
        )
        return result, pull_back(weights)[0]

    return run
