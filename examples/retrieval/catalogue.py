"""MovieLens as a retrieval task: out of all films, find the next few that a user will rate."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.movielens import load_ratings

HORIZON = 5
MEMORY = 10


class Moments(NamedTuple):
    """Users at some point of their history. Each array is `[users, films]`."""

    history: NDArray[np.float32]  # Rated so far, with the latest films weighted most.
    upcoming: NDArray[np.bool_]  # The next HORIZON films.
    unseen: NDArray[np.bool_]


class Catalogue:
    """Each user's last HORIZON ratings are for testing, and the HORIZON before for validation."""

    def __init__(self) -> None:
        ratings = load_ratings()
        _, user = np.unique(ratings.user, return_inverse=True)
        _, first, film = np.unique(ratings.movie, return_index=True, return_inverse=True)
        self.genres = ratings.genres.iloc[first].str.get_dummies().to_numpy(np.float32)
        self.lengths = np.bincount(user)
        # Where each film comes in each user's history.
        self.position = np.full((len(self.lengths), len(first)), np.inf, np.float32)
        self.position[user, film] = ratings.groupby("user").cumcount()

    def training(self, size: int, rng: np.random.Generator) -> Moments:
        users = rng.integers(len(self.lengths), size=size)
        return self.at(users, rng.integers(1, self.lengths[users] - 3 * HORIZON, endpoint=True))

    def validation(self) -> Moments:
        return self.at(np.arange(len(self.lengths)), self.lengths - 2 * HORIZON)

    def test(self) -> Moments:
        return self.at(np.arange(len(self.lengths)), self.lengths - HORIZON)

    def at(self, users: NDArray, now: NDArray) -> Moments:
        ahead = self.position[users] - now[:, None].astype(np.float32)
        unseen = ahead >= 0
        history = np.where(unseen, 0, MEMORY / (MEMORY + np.abs(ahead)))
        return Moments(history, unseen & (ahead < HORIZON), unseen)
