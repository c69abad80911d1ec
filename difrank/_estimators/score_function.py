"""The score-function estimator, for any function of a ranking."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from difrank._arrays.checks import ArrayLike, as_float, check_count, nan_unless
from difrank._arrays.compiled import compiled
from difrank._arrays.reductions import ReduceFn, safe_reduce
from difrank._arrays.sharding import auto_sharded
from difrank._estimators.shown import mean_of_others, with_policy_gradient
from difrank._policy.slates import draw_slates, place_slots, slot_log_probs
from difrank._policy.softmax import policy_scores


def score_function(
    objective: Callable[..., Any],
    *,
    samples: int = 8,
    topn: int | None = None,
    takes_slate: bool = False,
    on_host: bool = False,
) -> Callable[..., Array]:
    r"""Makes any function of a ranking differentiable, by sampling rankings from the policy.

    The result is the mean objective $\frac1S \sum_s R_s$ of $S$ Plackett-Luce rankings $y_s$, with
    the gradient $\frac1S \sum_s (R_s - b_s) \nabla \log P(y_s)$, where $b_s$ is the mean of the
    *other* samples. Both are unbiased for the expected objective, which may be a hard metric or a
    simulator and need not add up over items. Negate a metric to get a loss.

    Args:
        objective: `objective(scores, *args, **kwargs)`, giving one number for each list, or one
            for the whole batch (which is noisier). Its scores only encode a sampled ranking: they
            fall with the rank, and are -inf for items not shown. It is passed `where` and a
            `reduce_fn` if it has those keywords, as all metrics do.
        samples: $S$. With one sample there is no baseline.
        topn: How many ranks to draw; fewer are faster and less noisy. None follows the objective's
            own `topn` if it has one, and otherwise ranks every item.
        takes_slate: Pass the objective item indices `[..., topn]`, -1 for an empty slot, in place
            of scores.
        on_host: Call the objective with NumPy arrays, through `jax.pure_callback`, for code that
            JAX cannot trace. It must then give one number for each list.

    Returns:
        `f(key, scores, *args, where=None, reduce_fn=jnp.mean, **kwargs)`.

    Example:
        >>> def topics_covered(slate, topics):
        ...     return jax.nn.one_hot(topics[slate], 2).max(0).sum()
        >>> variety = difrank.score_function(topics_covered, topn=2, takes_slate=True, samples=999)
        >>> gradient = jax.grad(variety, 1)(jax.random.key(0), jnp.zeros(3), jnp.array([0, 0, 1]))
        >>> (gradient > 0).tolist()  # raise the only item on the second topic
        [False, False, True]
    """
    check_count("samples", samples)
    keywords = inspect.signature(objective).parameters
    own_topn = keywords["topn"].default if "topn" in keywords else None

    @auto_sharded
    def estimate(
        key: Array,
        scores: ArrayLike,
        *args: Any,
        where: ArrayLike | None = None,
        reduce_fn: ReduceFn | None = jnp.mean,
        **kwargs: Any,
    ) -> Array:
        if kwargs.get("segments") is not None:
            raise ValueError("score_function ranks whole rows; give each segment a row of its own")
        size = kwargs.get("topn", own_topn) if topn is None else topn
        size = None if size in (None, inspect.Parameter.empty) else check_count("topn", size)
        rankings, log_probs, is_list = _draw(
            key, scores, where, samples=samples, size=size, takes_slate=takes_slate
        )
        if "where" in keywords and where is not None:
            kwargs["where"] = where
        reports_counted = "reduce_fn" in keywords and not on_host
        if reports_counted:
            kwargs["reduce_fn"] = _with_counted
        elif "reduce_fn" in keywords:
            kwargs["reduce_fn"] = None

        def evaluate(ranking: Array) -> Array:
            if on_host:
                return _call_on_host(objective, is_list.shape, ranking, args, kwargs)
            return as_float("the objective's result", objective(ranking, *args, **kwargs))

        values, counted = jax.vmap(evaluate)(rankings), True
        if reports_counted:
            values, counted = values[:, 0], values[0, 1] > 0
        if values.shape[1:] not in ((), is_list.shape):
            raise ValueError(
                f"the objective returned shape {values.shape[1:]}; "
                f"expected {is_list.shape}, one number for each list, or a scalar"
            )
        return _attach_gradient(values, log_probs, is_list & counted, reduce_fn=reduce_fn)

    return estimate


def _with_counted(a: Array, where: Array | None = None) -> Array:
    """A `reduce_fn` that keeps each list's value, and whether the metric counts that list."""
    return jnp.stack([a, jnp.ones_like(a) if where is None else where.astype(a.dtype)])


@compiled("samples", "size", "takes_slate")
def _draw(
    key: Array,
    scores: ArrayLike,
    where: ArrayLike | None,
    *,
    samples: int,
    size: int | None,
    takes_slate: bool,
) -> tuple[Array, Array, Array]:
    """Rankings as the objective takes them, their log-probabilities, and which lists are real."""
    scores, mask = policy_scores(scores, where)
    size = size or scores.shape[-1]
    slates = draw_slates(key, scores, size, samples)
    log_probs = jax.vmap(lambda slate: slot_log_probs(scores, slate, mask).sum(-1))(slates)
    if takes_slate:
        return slates, log_probs, mask.any(-1)
    falling = jnp.broadcast_to(jnp.arange(size, 0, -1, scores.dtype), slates.shape)
    hidden = jnp.full_like(scores, -jnp.inf)
    return jax.vmap(place_slots, (None, 0, 0))(hidden, slates, falling), log_probs, mask.any(-1)


@compiled("reduce_fn")
def _attach_gradient(
    values: Array, log_probs: Array, is_list: Array, *, reduce_fn: ReduceFn | None
) -> Array:
    values = values.astype(log_probs.dtype)
    if values.shape != log_probs.shape:  # One value for the batch: all its lists share the credit.
        log_probs, is_list = log_probs.reshape(len(values), -1).sum(-1), is_list.any()
    values = jnp.where(is_list[None], values, 0)
    others = mean_of_others(values, jnp.ones_like(values, bool), (0,), None)
    values = nan_unless(~jnp.isnan(log_probs), values)
    change = with_policy_gradient(
        jnp.zeros_like(values), log_probs[..., None], (values - others)[..., None]
    )
    return safe_reduce((values + change).mean(0), is_list, reduce_fn)


def _call_on_host(
    objective: Callable[..., Any],
    shape: tuple[int, ...],
    ranking: Array,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Array:
    leaves, structure = jax.tree.flatten(((ranking, *args), kwargs))
    arrays = {i: jax.lax.stop_gradient(x) for i, x in enumerate(leaves) if isinstance(x, Array)}

    def call(arrays: dict[int, Array]) -> np.ndarray:
        args, kwargs = structure.unflatten(
            [np.asarray(arrays[i]) if i in arrays else leaf for i, leaf in enumerate(leaves)]
        )
        return np.asarray(objective(*args, **kwargs), np.float32)

    result = jax.ShapeDtypeStruct(shape, np.float32)
    return jax.pure_callback(call, result, arrays, vmap_method="sequential")
