"""The parts of `two_tower.py`."""
