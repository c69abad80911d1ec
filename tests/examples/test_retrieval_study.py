"""The retrieval study reads and splits without leaks, judges correctly, and learns."""

import gzip

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import interactions
import retrieval_study
import retriever
from difrank.study.errors import InputError


def clubs(users=60, length=15):
    """Each user picks among the 20 items of one of five clubs, at random times."""
    rng = np.random.default_rng(0)
    rows = [(u, 20 * (u % 5) + i) for u in range(users) for i in rng.permutation(20)[:length]]
    return pd.DataFrame(rows, columns=["user", "item"]).assign(time=rng.permutation(len(rows)))


def pairs_of(histories):
    users = np.repeat(np.arange(len(histories.lengths)), histories.lengths)
    return set(zip(users.tolist(), histories.items[: len(users)].tolist(), strict=True))


@pytest.mark.parametrize("how", interactions.SPLITS)
def test_no_pair_is_in_two_parts_even_if_it_is_repeated(how):
    validation, test = interactions.make_splits(pd.concat([clubs(), clubs()]), how, 0.2)
    training, tuning, judging = map(pairs_of, (validation.known, validation.held, test.held))
    assert len(training | tuning | judging) == len(training) + len(tuning) + len(judging) == 900
    assert pairs_of(test.known) == training | tuning
    assert len(judging) == 180


@pytest.mark.parametrize("how", ["time", "latest"])
def test_held_pairs_are_later(how):
    pairs = clubs()
    is_held = interactions.hold_out(pairs, how, 0.2)
    groups = pairs.user if how == "latest" else 0 * pairs.user
    assert (
        pairs.time[~is_held].groupby(groups).max() < pairs.time[is_held].groupby(groups).min()
    ).all()


def test_a_window_wraps_around_within_one_user():
    histories = interactions.Histories(*map(jnp.array, ([5, 6, 7, 8, 9], [0, 4, 4], [4, 0, 1])))
    window = histories.window(jnp.arange(3), 3, offsets=2)
    assert window.tolist() == [[7, 8, 5], [-1, -1, -1], [9, -1, -1]]


def test_a_folder_keeps_its_own_test_file(tmp_path):
    (tmp_path / "train.txt").write_text("0 1 2 3\r\n\r\n1 1 2 4\r\n2\r\n")
    with pytest.raises(InputError, match=r"no test\.txt"):
        interactions.load(tmp_path, None, 0.2)
    (tmp_path / "test.txt.gz").write_bytes(gzip.compress(b"0 4 5\n1 3\n2 1\n"))
    _, _, test = interactions.load(tmp_path, None, 0.2)
    assert test.known.lengths.tolist() == [3, 3, 0]
    assert test.held.lengths.tolist() == [2, 1, 1]
    assert test.users.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("header", "split", "expected"),
    [
        (["userId", "movieId", "Timestamp"], None, "split by time"),
        (["user_id", "item_id", "watch_time"], None, "split at random"),
        (["user_id", "item_id", "rating"], "time", "needs a table with a time column"),
        (["customer", "item_id", "time"], None, "name the user column with --user"),
    ],
)
def test_a_table_is_split_by_time_if_it_has_times(tmp_path, header, split, expected):
    clubs().to_csv(tmp_path / "log.csv", header=header, index=False, sep=";")
    arguments = tmp_path / "log.csv", split, 0.2
    if expected.startswith("split"):
        assert interactions.load(*arguments)[0] == f"log.csv, {expected}"
    else:
        with pytest.raises(InputError, match=expected):
            interactions.load(*arguments)


def test_judging_matches_numpy_for_short_and_long_histories():
    rng = np.random.default_rng(0)
    rows = [(u, i) for u, n in enumerate([5, 9, 30, 150]) for i in rng.permutation(200)[:n]]
    _, split = interactions.make_splits(pd.DataFrame(rows, columns=["user", "item"]), "random", 0.3)
    # One coordinate, so that no platform's matrix product rounds two scores out of order.
    vectors, (log_weights, bias) = (
        rng.normal(size=(split.catalogue, 1)),
        rng.normal(size=(2, split.catalogue)),
    )
    params = retriever.initial_params(split.catalogue, 1, rng)
    params |= {"vectors": vectors, "log_weights": log_weights, "bias": bias}
    discounts, expected = 1 / np.log2(np.arange(2, 22)), []
    for user in split.users:
        known, held = ([i for u, i in pairs_of(part) if u == user] for part in split[:2])
        signs = np.sign(vectors[:, 0])
        scores = np.sign(np.exp(log_weights[known]) @ signs[known]) * signs + 0.1 * bias
        scores[known] = -np.inf
        hits = np.isin(np.argsort(-scores)[:20], held)
        expected.append([hits @ discounts / discounts[: len(held)].sum(), hits.sum() / len(held)])
    assert np.any(expected)
    np.testing.assert_allclose(retriever.judge(params, split).T, expected, atol=1e-6)


@pytest.mark.parametrize(("top", "expected"), [(0.1, 0.1), (0.3, 0.3), (0.01, 0.05), (2.0, 0.4)])
def test_the_peak_is_interpolated_but_never_extrapolated(top, expected):
    grid = [0.05, 0.12, 0.2, 0.4]
    values = -(np.log(np.divide(grid, top)) ** 2)
    assert retrieval_study.peak(grid, values) == pytest.approx(expected, rel=0.02)


def test_a_fit_of_fewer_steps_than_one_call_still_trains(tmp_path, usual_promotion):
    clubs().to_csv(tmp_path / "log.csv", index=False)
    _, _, split = interactions.load(str(tmp_path / "log.csv"))
    params = retriever.fit(split, retrieval_study.make_losses(0.3)["power"], 8, 0.2, steps=30)
    assert retriever.judge(params, split)[1].mean() > 0.9


def test_the_study_learns_the_clubs_and_reports_the_lift(tmp_path, capsys, usual_promotion):
    clubs().to_csv(tmp_path / "log.csv", index=False)
    files = {"--data": "log.csv", "--csv": "table.csv", "--plot": "plot.png"}
    paths = [f"{option}={tmp_path / name}" for option, name in files.items()]
    options = "--widths 8 --temperatures 0.2 0.4 --seeds 2 --steps 50"
    retrieval_study.main([*paths, *options.split()])

    softmax, power = pd.read_csv(tmp_path / "table.csv").itertuples()
    assert min(softmax.recall, power.recall) > 0.9  # Chance is below 0.25.
    assert power.ndcg != softmax.ndcg
    assert power.lift == pytest.approx(100 * (power.ndcg / softmax.ndcg - 1), abs=0.01)
    assert power.low < power.lift < power.high
    assert f"{power.low:+.1f}% to {power.high:+.1f}%" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
