"""A norm whose statistics differ only by channel, with the sum and the ReLU after it."""

import functools

import jax
import jax.numpy as jnp

from jax_ops._core.checks import wide_dtype
from jax_ops._fuse import index as indices
from jax_ops._fuse.algebra import ONE, ZERO, Moment, Polynomial
from jax_ops._fuse.graph import Node, Value
from jax_ops._fuse.index import Index, Unknown
from jax_ops._fuse.matches import Arrays, Findings, Match
from jax_ops._fuse.normal_form import Norm
from jax_ops._fuse.tails import Tail, longer_tails
from jax_ops._ops.batch_norm import op as batch_norm_op

# A value that is made of the statistics: its index, and its factors of mean, mean², and variance.
_Statistic = tuple[Index, tuple[float, float, float]]


def match(norm: Norm, anchor: Node, findings: Findings) -> Match:
    """The frame's last axis is the channels."""
    channels = {len(norm.frame) - 1}
    if not (norm.scale.axes() | norm.bias.axes()) <= channels:
        raise Unknown("its scale or its bias does not follow the channels")
    tail = Tail(norm.y, norm.y_index, norm.frame)
    for longer in longer_tails(tail, findings.claimed):
        if longer.scale != ONE:
            break
        tail = longer
    statistics = _statistics_on_the_way(norm)
    return Match(
        "batch_norm",
        anchor,
        f"{tuple(norm.frame)}{tail.describe()}",
        nodes=[*norm.nodes, *tail.nodes],
        inputs=[norm.x, *norm.scale.operands(), *norm.bias.operands(), *tail.inputs],
        outputs=[tail.end, *statistics],
        run=functools.partial(_normalise, norm, tail, statistics),
    )


def _statistics_on_the_way(norm: Norm) -> dict[Value, _Statistic]:
    """Running averages take their values from among these."""
    mean, square = (Moment(power, norm.kept) for power in (1, 2))
    monomials = [frozenset({pair}) for pair in ((mean, 1), (mean, 2), (square, 1))]
    found = {}
    for (value, index), polynomial in norm.polynomials.items():
        terms = dict(polynomial.terms)
        is_vector = value.size == norm.frame[-1] and indices.axes_of(index) <= {len(norm.frame) - 1}
        if is_vector and terms and terms.keys() <= set(monomials):
            of_mean, of_its_square, of_squares = (terms.get(own, 0) for own in monomials)
            # The mean of the squares is the variance plus the square of the mean.
            cancels = Polynomial.of_number(of_its_square).is_close(
                Polynomial.of_number(-of_squares)
            )
            found[value] = (
                index,
                (of_mean, 0 if cancels else of_its_square + of_squares, of_squares),
            )
    return found


def _normalise(
    norm: Norm, tail: Tail, statistics: dict[Value, _Statistic], arrays: Arrays
) -> list[jax.Array]:
    dtype = norm.common_dtype
    x = indices.into_frame(jnp.asarray(arrays[norm.x], dtype), norm.x_index, norm.frame)
    residual = tail.residual_array(arrays)
    scale, bias, offset = (
        jnp.broadcast_to(own.evaluate(arrays, norm.frame, wide_dtype(dtype)).ravel(), x.shape[-1:])
        for own in (norm.scale, norm.bias, tail.offset)
    )
    y, (mean, variance) = batch_norm_op.of_whole_batch(
        x,
        scale,
        bias if tail.offset == ZERO else bias + offset,
        None if residual is None else residual.astype(dtype),
        norm.epsilon,
        options=batch_norm_op.Options("auto", None, tail.relu, residual is not None),
    )
    results = [tail.finish(y)]
    for value, (index, factors) in statistics.items():
        pairs = zip(factors, (mean, mean * mean, variance), strict=True)
        vector = functools.reduce(jnp.add, (factor * own for factor, own in pairs if factor))
        results.append(indices.out_of_frame(vector, index, value.shape).astype(value.dtype))
    return results
