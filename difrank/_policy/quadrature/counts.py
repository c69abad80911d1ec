"""How many of the *other* items have arrived: products of polynomials, in a tree.

A polynomial holds the probabilities of 0, 1, 2, ... arrivals along its first axis. A *form* holds
the weight of each count. Only non-negative terms are added, so tiny probabilities stay accurate.
"""

import jax
import jax.numpy as jnp
from jax import Array

_MOST_UNROLLED_TERMS = 12


def _pad(array: Array, before: int, after: int, axis: int = 0) -> Array:
    widths = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(array.ndim)]
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


def pull_back(form: Array, polynomial: Array, size: int) -> Array:
    """The form that a further count meets: `out[c] = sum_j form[c + j] * polynomial[j]`."""
    terms = len(polynomial)
    form = jax.lax.optimization_barrier(_pad(form, 0, size + terms - 1 - len(form)))
    if terms <= _MOST_UNROLLED_TERMS:
        parts = [form[j : j + size] * polynomial[j : j + 1] for j in range(terms)]
        return jax.lax.optimization_barrier(sum(parts[1:], parts[0]))

    def add_term(j: Array, total: Array) -> Array:
        return total + jax.lax.dynamic_slice_in_dim(form, j, size) * polynomial[j][None]

    first = form[:size] * polynomial[:1]
    return jax.lax.fori_loop(1, terms, add_term, first, unroll=4)


def _multiply(left: Array, right: Array, size: int) -> Array:
    size = min(size, len(left) + len(right) - 1)
    return pull_back(_pad(left, len(right) - 1, 0), right[::-1], size)


def leave_one_out(factors: Array, form: Array) -> tuple[Array, Array]:
    """Applies `form` to the count of all items but one, for each item.

    Args:
        factors: `[2, items, lanes]`, the chances that an item has not and has arrived.
        form: `[k, lanes]`.

    Returns:
        `[items, lanes]`, and the polynomial of all the items, `[<= k, lanes]`.
    """

    def descend(factors: Array) -> tuple[Array, Array]:
        size, groups, lanes = factors.shape
        if groups == 1:
            return form[:, None], factors[:, 0]
        if groups % 2:
            no_items = _pad(jnp.ones_like(factors[:1, :1]), 0, size - 1)
            factors = jnp.concatenate([factors, no_items], axis=1)
        pairs = factors.reshape(size, 2, -1, lanes)
        parents, whole = descend(_multiply(pairs[:, 0], pairs[:, 1], len(form)))
        # A group of m items leaves one out, so it needs the weights of m counts.
        forms = pull_back(parents[:, None], pairs[:, ::-1], min(len(form), group_size(groups)))
        return forms.reshape(len(forms), -1, lanes)[:, :groups], whole

    def group_size(groups: int) -> int:
        return 1 << ((items - 1).bit_length() - (groups - 1).bit_length())

    items = factors.shape[1]
    forms, whole = descend(factors)
    return forms[0], whole
