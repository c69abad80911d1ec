"""Functions that make losses out of other losses and metrics."""
