import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from difrank.nn import MultiTaskRanker, SharedBottom, ValueModel

TASKS = ("click", "like")
FEATURES = np.random.default_rng(0).normal(size=(6, 4, 3)).astype(np.float32)


def build(**options):
    ranker = MultiTaskRanker(TASKS, hidden=(5, 7), **options)
    return ranker, jax.jit(ranker.init)(jax.random.key(0), FEATURES)


def test_parameter_names_and_shapes_are_a_stored_format():
    _, variables = build(learn_weights=True, policy_head=True)
    assert {name: p.shape for name, p in flatten_dict(variables, sep="/").items()} == {
        "params/tasks/bottom_0/kernel": (3, 5),
        "params/tasks/bottom_0/bias": (5,),
        "params/tasks/bottom_1/kernel": (5, 7),
        "params/tasks/bottom_1/bias": (7,),
        "params/tasks/head_click/kernel": (7, 1),
        "params/tasks/head_click/bias": (1,),
        "params/tasks/head_like/kernel": (7, 1),
        "params/tasks/head_like/bias": (1,),
        "params/value/task_weights": (2,),
        "params/policy/hidden/kernel": (5, 16),
        "params/policy/hidden/bias": (16,),
        "params/policy/output/kernel": (16, 1),
    }


@pytest.mark.parametrize("options", [{}, {"learn_weights": True}, {"policy_head": True}])
def test_scores_start_as_the_weighted_sum_of_probabilities(options):
    ranker, variables = build(task_weights=(2.0, -0.5), **options)
    logits, scores = jax.jit(ranker.apply)(variables, FEATURES)
    probabilities = 1 / (1 + np.exp(-np.asarray(logits, float)))
    np.testing.assert_allclose(scores, probabilities @ [2.0, -0.5], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({}, {"tasks"}),
        ({"learn_weights": True}, {"value"}),
        ({"policy_head": True}, {"policy"}),
        ({"learn_weights": True, "policy_head": True}, {"value", "policy"}),
    ],
)
def test_a_loss_on_the_scores_trains_only_what_it_should(options, trained):
    ranker, variables = build(**options)
    variables = jax.tree.map(lambda p: p + 0.1, variables)  # Wakes the policy head's zero layer.
    gradient = jax.jit(jax.grad(lambda v: ranker.apply(v, FEATURES).scores.sum()))(variables)
    assert {name for name, g in gradient["params"].items() if optax.tree.norm(g) > 0} == trained


def test_heads_are_found_by_name_when_tasks_are_reordered():
    model = SharedBottom(TASKS, hidden=(4,))
    logits, variables = model.init_with_output(jax.random.key(0), FEATURES)
    swapped = SharedBottom(TASKS[::-1], hidden=(4,)).apply(variables, FEATURES)
    np.testing.assert_array_equal(swapped, logits[..., ::-1])


def test_low_precision_features_are_scored_in_float32():
    ranker, variables = build(policy_head=True)
    output = jax.eval_shape(ranker.apply, variables, jnp.asarray(FEATURES, jnp.bfloat16))
    assert output.logits.dtype == output.scores.dtype == jnp.float32


@pytest.mark.parametrize("tasks", ["click", (), ("click", "click"), 2])
def test_bad_task_names_are_refused(tasks):
    with pytest.raises(ValueError, match="tasks must be distinct names"):
        MultiTaskRanker(tasks).init(jax.random.key(0), FEATURES)


def test_one_weight_does_not_broadcast_over_two_tasks():
    with pytest.raises(ValueError, match=r"task_weights has shape \(1,\).*\(3, 2\)"):
        ValueModel((1.0,)).apply({}, jnp.zeros((3, 2)))
