import numpy as np
import pytest
import scipy.stats

from difrank.stats import mean_interval


def test_equals_the_paired_t_interval_with_bonferroni():
    new, old = np.random.default_rng(0).normal(size=(2, 12))
    expected = scipy.stats.ttest_rel(new, old).confidence_interval(1 - 0.1 / 4)
    interval = mean_interval(new, baseline=old, comparisons=4, confidence=0.9)
    np.testing.assert_allclose(interval, [(new - old).mean(), *expected])


def test_copies_of_a_list_or_a_seed_add_no_certainty():
    values = np.random.default_rng(1).normal(size=9)
    copies = np.tile(values, (4, 3))
    clusters = np.tile(list("abcdefghi"), 3)
    np.testing.assert_allclose(mean_interval(copies, clusters=clusters), mean_interval(values))


@pytest.mark.parametrize(
    ("user_spread", "seed_spread"), [(0, 0), (1, 0), (0, 0.05), (0.3, 0.1), (0.1, 1)]
)
def test_covers_the_truth_with_uneven_users_and_few_seeds(user_spread, seed_spread):
    rng = np.random.default_rng(2)
    users = np.repeat(np.arange(60), np.ceil(rng.lognormal(1, 1.2, 60)).astype(int))
    repeats, seeds, covered = 1500, 6, 0
    for _ in range(repeats):
        values = rng.normal(size=(seeds, len(users))) + user_spread * rng.normal(size=60)[users]
        interval = mean_interval(values + seed_spread * rng.normal(size=(seeds, 1)), clusters=users)
        covered += interval.low <= 0 <= interval.high
    assert 0.95 - 3 * np.sqrt(0.95 * 0.05 / repeats) < covered / repeats < 0.99


def test_one_cluster_says_nothing():
    assert mean_interval([1, 2, 3], clusters=[7, 7, 7]) == (2, -np.inf, np.inf)


def test_nan_is_not_hidden():
    assert np.isnan(mean_interval([[1, np.nan, 3], [1, 2, 3]])).all()


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([], {}, "values has shape"),
        ([1, 2], {"baseline": [[1], [2]]}, "baseline has shape"),
        ([1, 2], {"clusters": [1]}, "clusters has shape"),
        ([1, 2], {"confidence": 95}, "confidence must"),
        ([1, 2], {"comparisons": 0}, "comparisons must"),
    ],
)
def test_bad_arguments_are_named(values, options, message):
    with pytest.raises(ValueError, match=message):
        mean_interval(values, **options)
