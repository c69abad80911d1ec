"""Reads and writes a block of scores at the few places that a table of ids names.

The block is `[rows, lists]`. The table is `[lists, slots]`, and holds rows of the catalogue or -1.
Going through the block, not the embeddings, keeps the cost of a slot independent of their width.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from difrank._core.indexing import place, take
from difrank.retrieval._blocks import Block, Blocks
from difrank.retrieval._inputs import PADDING

_SLOTS_PER_TURN = 256
_RUN = 8  # Padding is dropped in runs of this many slots.
_SHORTEST_SORT = 2048


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """Visits every slot for each block. That suits wide blocks, and lets lists be sharded."""

    rows: Array

    @classmethod
    def of(cls, rows: Array, blocks: Blocks) -> "Slots":
        return cls(rows)

    def read(self, block: Block, scores: Array, into: Array) -> Array:
        """`into`, with the score of each slot whose row the block owns."""
        places = block.places(self.rows)
        found = take(scores, places.T, axis=0).T
        return jnp.where(places < block.size, found, into)

    def write(
        self,
        block: Block,
        scores: Array,
        values: Array | float,
        combine: Callable[..., Array] = jax.lax.scatter,
    ) -> Array:
        """`scores`, with the value of each slot whose row the block owns. Values broadcast."""
        values = jnp.broadcast_to(jnp.asarray(values, scores.dtype), self.rows.shape)
        return place(scores, block.places(self.rows), values, combine, axis=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SortedSlots(Slots):
    """Sorts the real slots by row, so that each block visits its own alone."""

    sorted_rows: Array
    origins: Array  # The flat index in the table of each sorted row.
    bounds: Array  # Where each block's rows begin among the sorted ones.

    @classmethod
    def of(cls, rows: Array, blocks: Blocks) -> "SortedSlots":
        sorted_rows, origins = _sorted_without_padding(rows.ravel())
        edges = blocks.size * jnp.arange(blocks.count + 1, dtype=jnp.uint32)
        return cls(rows, sorted_rows, origins, jnp.searchsorted(sorted_rows, edges))

    def _visit(self, block: Block, step: Callable[..., Array], state: Array) -> Array:
        """Applies `step(state, (lists, slots), places)`; a list past the end marks filler."""
        first, last = self.bounds[block.number], self.bounds[block.number + 1]
        width = self.rows.shape[1]

        def turn(number: Array, state: Array) -> Array:
            start = first + number * _SLOTS_PER_TURN
            rows, slots = (
                jax.lax.dynamic_slice_in_dim(array, start, _SLOTS_PER_TURN).astype(jnp.int32)
                for array in (self.sorted_rows, self.origins)
            )
            is_own = start + jnp.arange(_SLOTS_PER_TURN, dtype=jnp.int32) < last
            slots = jnp.where(is_own, slots, self.rows.size)
            return step(state, divmod(slots, width), rows - block.start)

        turns = (last - first + _SLOTS_PER_TURN - 1) // _SLOTS_PER_TURN
        return jax.lax.fori_loop(jnp.zeros_like(turns), turns, turn, state)

    def read(self, block: Block, scores: Array, into: Array) -> Array:
        def step(into: Array, slots: tuple[Array, Array], places: Array) -> Array:
            return into.at[slots].set(scores.at[places, slots[0]].get(mode="clip"), mode="drop")

        return self._visit(block, step, into)

    def write(
        self,
        block: Block,
        scores: Array,
        values: Array | float,
        combine: Callable[..., Array] = jax.lax.scatter,
    ) -> Array:
        axes = jax.lax.ScatterDimensionNumbers((), (0, 1), (0, 1))

        def step(scores: Array, slots: tuple[Array, Array], places: Array) -> Array:
            if isinstance(values, float):
                chosen = jnp.full_like(places, values, scores.dtype)
            else:
                chosen = values.at[slots].get(mode="clip")
            return combine(scores, jnp.stack([places, slots[0]], -1), chosen, axes, mode="drop")

        return self._visit(block, step, scores)


def _sorted_without_padding(rows: Array) -> tuple[Array, Array]:
    """The rows in order, unsigned so that -1 comes last, and the slot that each came from.

    Sorting is slow and real tables are mostly padding, so only about the real share is sorted.
    """
    runs = jnp.pad(rows, (0, -len(rows) % _RUN), constant_values=PADDING).reshape(-1, _RUN)
    is_used = (runs != PADDING).any(-1)
    used = jnp.flatnonzero(is_used, size=len(runs), fill_value=len(runs)).astype(jnp.int32)

    def sort_first(count: int) -> tuple[Array, Array]:
        keys = runs.at[used[:count]].get(mode="fill", fill_value=PADDING).ravel()
        slots = (used[:count, None] * _RUN + jnp.arange(_RUN, dtype=jnp.int32)[None]).ravel()
        keys, slots = jax.lax.sort((keys.astype(jnp.uint32), slots), is_stable=False)
        room = 0, runs.size + _SLOTS_PER_TURN - len(keys)
        return jnp.pad(keys, room, constant_values=~jnp.uint32(0)), jnp.pad(slots, room)

    counts = [len(runs) >> n for n in range(max(1, (runs.size // _SHORTEST_SORT).bit_length()))]
    shortest = (jnp.array(counts, jnp.int32) >= is_used.sum(dtype=jnp.int32)).sum() - 1
    return jax.lax.switch(shortest, [functools.partial(sort_first, count) for count in counts])
