"""Differentiable ranking in JAX."""

from difrank._arrays.reductions import sharded_mean

__all__ = ["sharded_mean"]
