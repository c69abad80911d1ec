"""Losses for labelled lists: pointwise, pairwise and listwise."""
