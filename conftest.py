"""Runs tests and doctests on four CPU devices, with JAX's implicit promotions switched off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import difrank

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture(autouse=True)
def doctest_names(doctest_namespace: dict[str, object]) -> None:
    doctest_namespace.update(difrank=difrank, jax=jax, jnp=jnp, np=np)
