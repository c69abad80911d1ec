"""MovieLens as a ranking task: order each user's latest films, knowing only the earlier ratings."""

import numpy as np
import pandas as pd

from common.movielens import load_ratings
from difrank.data import Letor

LIST_LENGTH = 30


def movielens_queries() -> Letor:
    """One query a user, with grades 0 to 4. No ranked rating reaches a feature."""
    ratings = load_ratings()
    by_user = ratings.groupby("user")
    length = np.minimum(by_user.rating.transform("size") // 2, LIST_LENGTH)
    is_ranked = by_user.cumcount(ascending=False) < length
    past, ranked = ratings[~is_ranked], ratings[is_ranked]

    surprise = past.rating - past.groupby("user").rating.transform("mean")
    film = surprise.groupby(past.movie).agg(["size", "mean", "std"])
    film["shrunk_mean"] = film["mean"] * film["size"] / (film["size"] + 5)
    user = past.groupby("user").agg({"rating": ["size", "mean", "std"], "year": "mean"})

    genres = ratings.genres.str.get_dummies()
    past_genres, ranked_genres = genres[~is_ranked], genres[is_ranked].to_numpy()
    seen = past_genres.groupby(past.user).sum()
    liked = past_genres.mul(surprise, axis=0).groupby(past.user).sum() / (seen + 5)

    def over_genres(taste: pd.DataFrame) -> np.ndarray:
        return (taste.loc[ranked.user].to_numpy() * ranked_genres).sum(1) / ranked_genres.sum(1)

    features = np.column_stack(
        [
            film.reindex(ranked.movie).fillna(0),
            user.loc[ranked.user],
            ranked.year,
            over_genres(liked),
            over_genres(seen.div(seen.sum(axis=1), axis=0)),
            ranked_genres,
        ]
    )
    return Letor(features, np.ceil(ranked.rating.to_numpy()) - 1, ranked.user.to_numpy())
