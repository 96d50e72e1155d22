"""What the matchers find in one graph."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from jax_ops._core.checks import FLOAT_DTYPES
from jax_ops._core.unpromised import varying_axes
from jax_ops._fuse.graph import Node, Value
from jax_ops._fuse.index import Unknown

Arrays = Mapping[Value, Any]


@dataclasses.dataclass(eq=False)
class Match:
    kind: str
    anchor: Node  # Whose line of source the report gives.
    description: str
    nodes: Iterable[Node]  # Those that it stands in for.
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    run: Callable[[Arrays], Sequence[jax.Array]]  # From the inputs' arrays to the outputs'.


@dataclasses.dataclass(frozen=True)
class NearMiss:
    kind: str
    anchor: Node
    reason: str


@dataclasses.dataclass
class Findings:
    matches: list[Match] = dataclasses.field(default_factory=list)
    near_misses: list[NearMiss] = dataclasses.field(default_factory=list)
    claimed: set[Node] = dataclasses.field(default_factory=set)

    def add(self, match: Match) -> None:
        _check_types(match)
        self.matches.append(match)
        self.claimed.update(match.nodes)


def require_plain_floats(*values: Value) -> None:
    for value in values:
        if value.dtype not in FLOAT_DTYPES or value.aval.weak_type:
            raise Unknown(f"it works in {'weakly typed ' * value.aval.weak_type}{value.dtype}")
        if value.is_symbolic:
            raise Unknown("its shape is symbolic")
        if value.size == 0:
            raise Unknown("it is empty")


def _check_types(match: Match) -> None:
    """Under explicit sharding or `shard_map`, a type also says how an array lies on the devices."""
    avals = [value.aval for value in (*match.inputs, *match.outputs)]
    if len({varying_axes(value.aval) for value in (match.inputs[0], *match.outputs)}) > 1:
        raise Unknown("its operands vary over more mesh axes than its input")
    if not any(any(aval.sharding.spec) for aval in avals):
        return

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        return match.run(dict(zip(match.inputs, arrays, strict=True)))

    with match.anchor.equation.ctx.manager:
        try:
            results = jax.make_jaxpr(run)(*avals[: len(match.inputs)]).out_avals
        except Exception as error:  # JAX does not export the class of its errors of sharding.
            if type(error).__name__ != "ShardingTypeError":
                raise
            results = None
    if results != avals[len(match.inputs) :]:
        raise Unknown("it is explicitly sharded along another axis than the batch")
