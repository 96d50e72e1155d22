"""What follows a layer and can join its kernel: a scale, an offset, a residual sum and a ReLU."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core.checks import wide_dtype
from jax_ops._core.unpromised import run_equation
from jax_ops._fuse import index as indices
from jax_ops._fuse.algebra import ONE, ZERO, Operand, Polynomial
from jax_ops._fuse.expansion import Expansion
from jax_ops._fuse.graph import Graph, Node, Value
from jax_ops._fuse.index import Index, Unknown
from jax_ops._fuse.matches import Arrays


@dataclasses.dataclass(frozen=True)
class Tail:
    """`end` is `start * scale + residual + offset`, perhaps through a ReLU."""

    end: Value
    index: Index  # Of the end.
    frame: Sequence[int]  # Its last axis is the channels.
    nodes: tuple[Node, ...] = ()
    scale: Polynomial = ONE
    offset: Polynomial = ZERO
    residual: Operand | None = None
    relu: bool = False

    @property
    def inputs(self) -> list[Value]:
        residual = [self.residual.value] if self.residual else []
        return [*self.scale.operands(), *self.offset.operands(), *residual]

    def describe(self) -> str:
        parts = {"scale": self.scale != ONE, "bias": self.offset}
        parts |= {"sum": self.residual, "ReLU": self.relu}
        return "".join(f", {name}" for name, is_there in parts.items() if is_there)

    def vector(self, polynomial: Polynomial, arrays: Arrays) -> jax.Array:
        values = polynomial.evaluate(arrays, self.frame, wide_dtype(self.end.dtype))
        return jnp.broadcast_to(values.ravel(), self.frame[-1:])

    def residual_array(self, arrays: Arrays) -> jax.Array | None:
        if self.residual is None:
            return None
        array = jnp.asarray(arrays[self.residual.value], self.end.dtype)
        return indices.into_frame(array, self.residual.index, self.frame)

    def finish(self, result: jax.Array) -> jax.Array:
        """From the frame's layout to the end's."""
        return indices.out_of_frame(result, self.index, self.end.shape).astype(self.end.dtype)


def longer_tails(tail: Tail, claimed: Collection[Node]) -> Iterator[Tail]:
    """Each takes one more step, for as long as nothing else uses the values on the way."""
    while not tail.relu and (node := tail.end.only_user) and node not in claimed:
        try:
            changes = _step(tail, node)
        except Unknown:
            return
        tail = dataclasses.replace(tail, end=node.output, nodes=(*tail.nodes, node), **changes)
        if not node.only_rearranges:
            yield tail


def _step(tail: Tail, node: Node) -> dict[str, Any]:
    if node.only_rearranges:
        return {"index": indices.of_output(node, tail.index)}
    if _is_relu(node):
        return {"relu": True}
    if node.name not in ("add", "sub", "mul", "div") or node.output.shape != tail.end.shape:
        raise Unknown("it is another operation")
    if node.output.dtype != tail.end.dtype or (
        node.name in ("sub", "div") and node.inputs[1] is tail.end
    ):
        raise Unknown("it is another operation")
    other = Expansion().input(node, 1 - node.inputs.index(tail.end), tail.index)
    if other.axes() <= {len(tail.frame) - 1}:
        if node.name in ("add", "sub"):
            return {"offset": tail.offset + other if node.name == "add" else tail.offset - other}
        factor = other ** (1 if node.name == "mul" else -1)
        if tail.residual is None:
            return {"scale": tail.scale * factor, "offset": tail.offset * factor}
    elif node.name == "add" and tail.residual is None:
        (atom,) = other.atoms()
        if isinstance(atom, Operand) and atom.value.size == tail.end.size:
            return {"residual": atom}
    raise Unknown("its operand varies over the image")


def _is_relu(node: Node) -> bool:
    """As `jax.nn.relu`, whose gradient at zero is zero. A plain maximum's is a half."""
    if node.name != "custom_jvp_call" or (len(node.inputs), len(node.outputs)) != (1, 1):
        return False
    if not _is_maximum_with_zero(Graph(node.params["call_jaxpr"])):
        return False

    def derivative(x: jax.Array, tangent: jax.Array) -> Any:
        return jax.jvp(lambda x: run_equation(node.equation, x)[0], [x], [tangent])

    aval = node.inputs[0].aval
    with node.equation.ctx.manager:
        graph = Graph(jax.make_jaxpr(derivative)(aval, aval))
    (x, tangent), (y, change) = graph.arguments, graph.results
    if not (y.node and y.is_from("custom_jvp_call") and y.node.inputs == [x]):
        return False
    if not (change.node and change.is_from("select_n")):
        return False
    passes, otherwise, chosen = change.node.inputs[:3]
    if not (passes.node and passes.is_from("gt") and otherwise.number == 0 and chosen is tangent):
        return False
    return passes.node.inputs[0] is x and passes.node.inputs[1].number == 0


def _is_maximum_with_zero(graph: Graph) -> bool:
    node = graph.results[0].node
    if not node or node.name != "max":
        return False
    return node.inputs[0] is graph.arguments[0] and node.inputs[1].number == 0
