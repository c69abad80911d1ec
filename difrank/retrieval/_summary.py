"""What a loss needs of each list's scores: those of a few chosen items, and sums over the rest."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from difrank._core.gradients import first_order_only
from difrank._platform.fusion import kept_in_loop
from difrank._platform.schedules import ACCELERATOR_BLOCK, planned_size, tuned
from difrank._platform.symmetric import symmetric_linear
from difrank.retrieval._blocks import (
    Block,
    Blocks,
    from_bits,
    in_parts,
    on_several_devices,
    to_bits,
    varying_alike,
)
from difrank.retrieval._inputs import PADDING, Embeddings
from difrank.retrieval._slots import Slots, SortedSlots

# The scores in one block. They fit a CPU's cache, unless each block must visit every slot.
CPU_BLOCK = 1 << 20
WIDE_CPU_BLOCK = 1 << 22

_MOMENTS = 4
_LARGEST_SUM = 1e8  # Beyond it, scores lie so far above the floor that digits are lost.


class Summary(NamedTuple):
    """The scores of each list, in brief. Only `scores` and `moments` have a derivative."""

    scores: Array  # [lists, slots], of the chosen; -inf at padding, and NaN if also excluded
    moments: Array  # [powers, lists]: the sum of exp(p (score - floor)) for p = 1, 2, ...
    floor: Array  # [lists]


def summarise(
    embeddings: Embeddings, chosen: Array, excluded: Array, floor: Array | None = None
) -> Summary:
    """Sums over the catalogue, leaving out each list's `excluded` rows.

    Without a `floor` there is one moment, which covers the `chosen` rows too, and its floor is one
    of the list's highest scores. With one, four moments cover the rest, which must lie below it.
    """
    queries, has_floor = embeddings.queries, floor is not None
    lowest = jnp.full_like(queries[:, 0], jnp.finfo(queries.dtype).min)
    floor = lowest if floor is None else jnp.maximum(floor, lowest)
    (lists, width), is_sharded = queries.shape, on_several_devices(embeddings)
    precision = jax.default_matmul_precision.value  # The derivative is traced later.

    def run(schedule: tuple[int, type[Slots]]) -> Summary:
        scores_in_block, slots = schedule
        block_size = scores_in_block // max(planned_size([lists]), width)

        def of_part(part: Embeddings, chosen: Array, excluded: Array) -> Summary:
            blocks = Blocks.of_about(block_size, len(part.items))
            plan = _Plan(blocks, slots, has_floor, blocks.count > 1 and not is_sharded, precision)
            return _summarise(plan, *varying_alike(part, chosen, excluded, floor))

        return in_parts(of_part, embeddings, chosen, excluded)

    can_sort = not (is_sharded or jax.export.is_symbolic_dim(lists) or lists == 0)
    on_cpu = (CPU_BLOCK, SortedSlots) if can_sort else (WIDE_CPU_BLOCK, Slots)
    parts = tuned(run, cpu=on_cpu, accelerator=(ACCELERATOR_BLOCK, Slots))
    floors = jax.lax.stop_gradient(parts.floor)
    highest = floors.max(0)
    return Summary(
        jnp.where(chosen == PADDING, -jnp.inf, parts.scores.sum(0)),
        (parts.moments * jnp.exp(floors - highest[None])[:, None]).sum(0),
        highest,
    )


class _Plan(NamedTuple):
    blocks: Blocks
    slots: type[Slots]
    has_floor: bool
    is_lazy: bool  # Whether to look for a block's best score only when its sum calls for it.
    precision: str | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Sweep:
    """The summary of one part of the catalogue, its derivative, and the transpose of that."""

    plan: _Plan = dataclasses.field(metadata={"static": True})
    embeddings: Embeddings
    chosen: Slots
    excluded: Slots | None

    @classmethod
    def of(cls, plan: _Plan, embeddings: Embeddings, chosen: Array, excluded: Array) -> "_Sweep":
        slots = functools.partial(plan.slots.of, blocks=plan.blocks)
        return cls(plan, embeddings, slots(chosen), slots(excluded) if excluded.shape[1] else None)

    @property
    def no_scores(self) -> Array:
        return jnp.zeros_like(self.chosen.rows, self.embeddings.queries.dtype)

    def _dot(self, left: Array, right: Array) -> Array:
        return jnp.matmul(left, right, precision=self.plan.precision)

    def _open(self, block: Block) -> tuple[Array, Array, Array]:
        """The block's items, its bias, and its dot products with -inf where they are excluded.

        The products are `[rows, lists]`. That way round, a CPU transposes only small matrices.
        """
        queries, items, bias = self.embeddings
        bias = block.bias(bias)
        items = jnp.where(bias[:, None] == -jnp.inf, 0, block.of(items).astype(queries.dtype))
        products = self._dot(items, queries.T)
        if self.excluded is not None:
            products = self.excluded.write(block, products, -jnp.inf)
        return items, bias, products

    def _ratios(self, products: Array, bias: Array, floor: Array) -> Array:
        exponents = products + bias[:, None] - floor[None]
        # The floor came from another product, which may have rounded otherwise.
        return jnp.exp(jnp.minimum(exponents, 0) if self.plan.has_floor else exponents)

    def _add_moments(self, products: Array, bias: Array, total: Summary) -> Summary:
        def above(floor: Array) -> Summary:
            ratios = self._ratios(products, bias, floor)
            if len(total.moments) > 1:
                ratios = kept_in_loop(ratios)
            sums = jnp.stack([(ratios**p).sum(0) for p in range(1, len(total.moments) + 1)])
            earlier = total.moments * jnp.exp(total.floor - floor)[None]
            return total._replace(moments=earlier + sums, floor=floor)

        def above_the_best() -> Summary:
            return above(jnp.maximum(total.floor, (products + bias[:, None]).max(0)))

        if self.plan.has_floor:
            return above(total.floor)
        if not self.plan.is_lazy:
            return above_the_best()
        hoped = above(total.floor)
        return jax.lax.cond((hoped.moments > _LARGEST_SUM).any(), above_the_best, lambda: hoped)

    def summary(self, floor: Array) -> Summary:
        def add_block(block: Block, total: Summary) -> Summary:
            _, bias, products = self._open(block)
            total = total._replace(scores=self.chosen.read(block, products, total.scores))
            if self.plan.has_floor:
                # This is -inf. Made from what was read, it lets the block be changed in place.
                hidden = jnp.fmin(total.scores[:, :1], -jnp.inf)
                products = self.chosen.write(block, products, hidden)
            return self._add_moments(products, bias, total)

        moments = jnp.stack([jnp.zeros_like(floor)] * (_MOMENTS if self.plan.has_floor else 1))
        start = Summary(self.no_scores, moments, floor)
        total = self.plan.blocks.fold(add_block, start)
        scores = total.scores + self.embeddings.bias.at[self.chosen.rows].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        return total._replace(scores=jnp.where(total.scores == -jnp.inf, jnp.nan, scores))

    def _reopen(self, block: Block, floor: Array) -> tuple[Array, Array]:
        """The block's items, and the ratio of each score that the moments cover."""
        items, bias, products = self._open(block)
        if self.plan.has_floor:
            products = self.chosen.write(block, products, -jnp.inf)
        return items, self._ratios(products, bias, floor)

    def push_forward(self, summary: Summary, change: Embeddings) -> tuple[Array, Array]:
        """How the scores and the moments change with the embeddings."""
        queries = self.embeddings.queries

        def add_block(block: Block, total: tuple[Array, Array]) -> tuple[Array, Array]:
            items, ratios = self._reopen(block, summary.floor)
            moved = self._dot(items, change.queries.T) + block.of(change.bias)[:, None]
            moved += self._dot(block.of(change.items).astype(queries.dtype), queries.T)
            sums = [p * (ratios**p * moved).sum(0) for p in range(1, len(total[1]) + 1)]
            return self.chosen.read(block, moved, total[0]), total[1] + jnp.stack(sums)

        return self.plan.blocks.fold(add_block, (self.no_scores, jnp.zeros_like(summary.moments)))

    def pull_back(self, summary: Summary, slopes: tuple[Array, Array]) -> Embeddings:
        """The gradient by the embeddings, from those by the scores and by the moments."""
        (queries, table, _), (by_scores, by_moments) = self.embeddings, slopes

        def add_block(block: Block, total: Embeddings) -> Embeddings:
            items, ratios = self._reopen(block, summary.floor)
            slope = jnp.zeros_like(ratios)
            for p in range(len(by_moments), 0, -1):
                slope = (slope + (p * by_moments[p - 1])[None]) * ratios
            slope = self.chosen.write(block, slope, by_scores, jax.lax.scatter_add)
            by_items = self._dot(slope, queries).astype(table.dtype)
            return Embeddings(
                total.queries + self._dot(items.T, slope),
                block.written(total.items, by_items),
                block.written(total.bias, slope.sum(1)),
            )

        zeros = jax.tree.map(lambda table: jnp.zeros_like(to_bits(table)), self.embeddings)
        total = self.plan.blocks.fold(add_block, zeros._replace(queries=zeros.queries.T))
        return jax.tree.map(from_bits, total._replace(queries=total.queries.T), self.embeddings)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summarise(
    plan: _Plan, embeddings: Embeddings, chosen: Array, excluded: Array, floor: Array
) -> Summary:
    return _Sweep.of(plan, embeddings, chosen, excluded).summary(floor)


@_summarise.defjvp
def _summarise_jvp(
    plan: _Plan, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Summary, Summary]:
    sweep = _Sweep.of(plan, *primals[:3])
    summary = sweep.summary(primals[3])
    summary = summary._replace(moments=first_order_only(summary.moments))
    still = jax.tree.map(jnp.zeros_like, summary)
    _, (scores, moments) = symmetric_linear(_both_ways, (sweep, summary), (tangents[0], still[:2]))
    return summary, still._replace(scores=scores, moments=moments)


def _both_ways(constants: tuple[_Sweep, Summary], pair: tuple[Any, Any]) -> tuple[Any, Any]:
    """The derivative beside its transpose: a symmetric map, of which each mode uses one half.

    JAX's own transpose of a loop over slices would add up a whole table at each turn.
    """
    sweep, summary = constants
    return sweep.pull_back(summary, pair[1]), sweep.push_forward(summary, pair[0])
