"""The parts of `learning_to_rank.py`."""
