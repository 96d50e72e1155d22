"""A group norm with the SiLU after it, and perhaps with a 3x3 convolution after that."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core.checks import wide_dtype
from jax_ops._fuse import index as indices
from jax_ops._fuse.algebra import ONE, ZERO, Element, Polynomial
from jax_ops._fuse.convolutions import Convolution
from jax_ops._fuse.expansion import Expansion
from jax_ops._fuse.graph import Node, Value
from jax_ops._fuse.index import Index, Unknown
from jax_ops._fuse.matches import Arrays, Findings, Match
from jax_ops._fuse.normal_form import Norm
from jax_ops._fuse.tails import Tail, longer_tails
from jax_ops._ops.group_norm import op as group_norm_op
from jax_ops._ops.resblock import norm_conv

_SILUS = (
    ("logistic", "mul"),  # z * sigmoid(z)
    ("neg", "exp", "add", "div"),  # z / (1 + exp(-z))
    ("neg", "exp", "add", "div", "mul"),  # z * (1 / (1 + exp(-z)))
)


@dataclasses.dataclass(frozen=True)
class _Activated:
    """`silu(norm(x + shift))`. The frame is a sample's axes, after the batch if there is one."""

    norm: Norm
    has_batch: bool
    groups: int
    x: Value
    x_index: Index
    shift: Polynomial
    end: Tail
    nodes: tuple[Node, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return *[1] * (not self.has_batch), *self.norm.frame

    @property
    def inputs(self) -> list[Value]:
        polynomials = self.norm.scale, self.norm.bias, self.shift
        return [self.x, *(value for own in polynomials for value in own.operands())]

    def operands(self, arrays: Arrays) -> list[Any]:
        """x, and the scale, the bias and the shift, with one row or one for each sample."""
        frame, dtype = self.norm.frame, self.norm.common_dtype
        x = indices.into_frame(jnp.asarray(arrays[self.x], dtype), self.x_index, frame)
        rows = []
        for polynomial in (self.norm.scale, self.norm.bias, self.shift):
            values = polynomial.evaluate(arrays, frame, wide_dtype(dtype))
            values = values.reshape(-1, values.shape[-1])
            rows.append(jnp.broadcast_to(values, (len(values), frame[-1])))
        return [x.reshape(self.shape), *rows]


def match(norm: Norm, has_batch: bool, anchor: Node, findings: Findings) -> Match:
    """The frame's last axis is the channels."""
    channels = len(norm.frame) - 1
    row_axes = {0, channels} if has_batch else {channels}
    if not (norm.scale.axes() | norm.bias.axes()) <= row_axes:
        raise Unknown("its scale or its bias varies over the positions")
    groups = indices.extent_of(digit for digit in norm.kept if digit.axis == channels)
    silu = _silu_after(norm)
    x, x_index, shift, shifting = _split_off_shift(norm, row_axes, findings)
    nodes = *shifting, *norm.nodes, *silu.nodes
    own = _Activated(norm, has_batch, groups, x, x_index, shift, silu, nodes)
    description = f"{own.shape} in {groups} groups"
    if not (following := _convolution_after(own, findings)):
        run = functools.partial(_activate, own)
        return Match("group_norm_silu", anchor, description, nodes, own.inputs, [silu.end], run)
    conv, moves = following
    tail = conv.empty_tail
    for longer in longer_tails(tail, findings.claimed):
        if longer.scale != ONE or longer.relu:
            break
        # The kernel adds a bias only beside a sum. By itself, it is left for the next norm to take.
        tail = longer if longer.residual else tail
    return Match(
        "norm_conv",
        conv.node,
        f"{description}, by {conv.kernel_shape}{tail.describe()}",
        nodes=[*nodes, *moves, conv.node, *tail.nodes],
        inputs=[*own.inputs, conv.kernel, *tail.inputs],
        outputs=[tail.end],
        run=functools.partial(_activate_and_convolve, own, conv, tail),
    )


def _rearranged(tail: Tail) -> Tail:
    """Goes on through the moves that have no other users."""
    while (node := tail.end.only_user) and node.only_rearranges:
        index = indices.of_output(node, tail.index)
        tail = Tail(node.output, index, tail.frame, (*tail.nodes, node))
    return tail


def _silu_after(norm: Norm) -> Tail:
    tail = _rearranged(Tail(norm.y, norm.y_index, norm.frame))
    z = tail.end
    steps = next(filter(None, (_silu_from(z, first) for first in z.users)), None)
    if not steps:
        raise Unknown("no SiLU follows it")
    if len(z.users) != 2 or z.is_result:
        raise Unknown("its result is also used without the SiLU")
    return Tail(steps[-1].output, tail.index, tail.frame, (*tail.nodes, *steps))


def _silu_from(z: Value, first: Node) -> list[Node] | None:
    """The steps of `silu(z)`, if it begins with this one."""
    steps = [first]
    while len(steps) < max(map(len, _SILUS)) and (user := steps[-1].output.only_user):
        steps.append(user)
    for spelling in _SILUS:
        own = steps[: len(spelling)]
        if tuple(node.name for node in own) != spelling or z not in own[-1].inputs:
            continue
        if any(node.output.aval != z.aval for node in own):
            continue
        pairs = list(itertools.pairwise(own))
        others = [value for a, b in pairs[:-1] for value in b.inputs if value is not a.output]
        divides_rightly = all(b.inputs[1] is a.output for a, b in pairs if b.name == "div")
        if divides_rightly and all(value.number == 1 for value in others):
            return own
    return None


def _split_off_shift(
    norm: Norm, row_axes: set[int], findings: Findings
) -> tuple[Value, Index, Polynomial, list[Node]]:
    """The kernels add a bias or a time embedding at no cost, if only the norm takes that sum."""
    x, index, shift = norm.x, norm.x_index, ZERO
    taken: list[Node] = []
    while (node := x.node) and node not in findings.claimed and not x.is_result:
        if not norm.nodes.union(taken).issuperset(x.users):
            break
        large = [value for value in node.inputs if value.distinct_size == x.size]
        if len(large) != 1 or not (node.name == "add" or node.only_rearranges):
            break
        try:
            total = Expansion(large[0], {x})(x, index)
            (element,) = (atom for atom in total.atoms() if isinstance(atom, Element))
            rest = Polynomial(total.terms - Polynomial.of_atom(element).terms)
            if not rest.axes() <= row_axes:
                break
            x, index, shift = large[0], element.index, shift + rest
        except Unknown:
            break
        taken.append(node)
    return x, index, shift, taken


def _convolution_after(
    own: _Activated, findings: Findings
) -> tuple[Convolution, tuple[Node, ...]] | None:
    try:
        tail = _rearranged(dataclasses.replace(own.end, nodes=()))
        node = tail.end.only_user
        if not node or node.name != "conv_general_dilated" or node.inputs[0] is not tail.end:
            return None
        conv = Convolution(node)
    except Unknown:
        return None
    # Without a batch, the frame's axes are the image's last three.
    index = tuple(digit._replace(axis=digit.axis + (not own.has_batch)) for digit in tail.index)
    is_plain = conv.window == ((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
    is_plain &= conv.groups == 1 and not conv.is_transposed
    has_same_axes = (conv.x_shape, conv.x_index) == (own.shape, index)
    if is_plain and has_same_axes and own.norm.common_dtype == conv.x.dtype:
        return conv, tail.nodes
    return None


def _activate(own: _Activated, arrays: Arrays) -> list[jax.Array]:
    options = group_norm_op.Options("auto", own.groups, own.norm.epsilon)
    x, scale, bias, shift = own.operands(arrays)
    return [own.end.finish(group_norm_op.unchecked(x, scale, bias, shift, options))]


def _activate_and_convolve(
    own: _Activated, conv: Convolution, tail: Tail, arrays: Arrays
) -> list[jax.Array]:
    x, *rows = own.operands(arrays)
    residual, addends = tail.residual_array(arrays), None
    if residual is not None:
        addends = norm_conv.Addends(tail.vector(tail.offset, arrays)[None], residual)
    options = norm_conv.Options("auto", own.groups, own.norm.epsilon, conv.node.params["precision"])
    operands = x, norm_conv.Norm(*rows), conv.kernel_array(arrays), addends
    return [tail.finish(norm_conv.by_itself(*operands, options=options))]
