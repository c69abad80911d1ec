"""Ranking metrics, exact under ties, and metrics of calibration."""
