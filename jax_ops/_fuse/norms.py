"""Finds the norms, and tells batch norms from group norms."""

from jax_ops._fuse import batch_norms, group_norms
from jax_ops._fuse import index as indices
from jax_ops._fuse.expansion import EXPANDABLE, is_float
from jax_ops._fuse.graph import ROOTS, Graph, Node, Value
from jax_ops._fuse.index import Unknown
from jax_ops._fuse.matches import Findings, Match, NearMiss
from jax_ops._fuse.normal_form import Norm, Region, source_of

# How far back from a root its sums are looked for, for the report.
_MOST_STEPS_TO_A_SUM = 10


def find(graph: Graph, findings: Findings) -> None:
    reasons: dict[Node, str] = {}  # By root.
    tried: set[Value] = set()
    for total in graph.named("reduce_sum"):
        if total in findings.claimed or not is_float(total.output) or total.inputs[0].is_symbolic:
            continue
        if (x := source_of(total.inputs[0])) not in tried:
            _search(Region(x, findings.claimed), total, findings, reasons)
            if total not in findings.claimed:  # Otherwise a second norm may take the same array.
                tried.add(x)
    for root in graph.nodes:
        is_left = root.name in ROOTS and root not in findings.claimed and root.output.shape
        if is_left and (reason := reasons.get(root) or _obstacle_before(root)):
            findings.near_misses.append(NearMiss("norm", root, reason))


def _search(region: Region, total: Node, findings: Findings, reasons: dict[Node, str]) -> None:
    complaints = []
    for y in region.candidates():
        try:
            findings.add(_match(region, y, total, findings))
            return
        except Unknown as error:
            complaints.append(error)
    # Why a whole norm does not suit says more than why its parts are no norms.
    best = max(complaints, key=lambda error: isinstance(error, _Unsuited), default=None)
    for node in region.nodes:
        if best and node.name in ROOTS:
            reasons.setdefault(node, str(best))


class _Unsuited(Unknown):
    """It is a norm, but none that has a kernel."""


def _match(region: Region, y: Value, anchor: Node, findings: Findings) -> Match:
    rank = len(y.shape)
    norm = region.read_as_norm(y, range(rank))
    complaint: Unknown | None = None
    # The channels come last, or else after the batch, or first in a single sample.
    for channels in dict.fromkeys([rank - 1, 1, 0] if rank > 2 else [rank - 1]):
        order = [*(axis for axis in range(rank) if axis != channels), channels]
        own = norm if channels == rank - 1 else region.read_as_norm(y, order)
        try:
            if match := _match_in_frame(own, channels, anchor, findings):
                return match
        except Unknown as error:
            complaint = complaint or error
    raise _Unsuited(complaint or "its statistics are neither a batch norm's nor a group norm's")


def _match_in_frame(norm: Norm, channels: int, anchor: Node, findings: Findings) -> Match | None:
    """None if its statistics suit neither norm, with the frame's last axis as the channels."""
    last, count = len(norm.frame) - 1, norm.frame[-1]
    # Only which places share their statistics matters here, and not where x has them.
    kept = indices.joined(digit._replace(stride=digit.unit) for digit in norm.kept)
    of_channels = [digit for digit in kept if digit.axis == last]
    if last == 0 or any(digit.unit * digit.extent != count for digit in of_channels):
        return None
    others = [digit for digit in kept if digit.axis != last]
    has_batch = bool(others) or (norm.frame[0] == 1 and channels != 0)
    is_by_sample = not others or (indices.axes_of(tuple(others)), others[0].extent) == (
        {0},
        norm.frame[0],
    )
    has_positions = (
        indices.extent_of(kept) * (count // indices.extent_of(of_channels)) < norm.y.size
    )
    is_by_channel = not others and indices.extent_of(of_channels) == count
    # A sequence's layer norm must not pass for a batch norm with its channels in the middle.
    follows_the_batch = channels == 1 and (last > 2 or norm.frame[0] > 1)
    is_batch_norm = is_by_channel and (channels == last or follows_the_batch)
    if is_by_sample and has_positions and (has_batch or not is_batch_norm):
        try:
            return group_norms.match(norm, has_batch, anchor, findings)
        except Unknown:
            if not is_batch_norm:
                raise
    return batch_norms.match(norm, anchor, findings) if is_batch_norm else None


def _obstacle_before(root: Node) -> str | None:
    """Why a root of sums was not even tried as a norm."""
    level: dict[Node, str | None] = {root: None}
    for _ in range(_MOST_STEPS_TO_A_SUM):
        earlier: dict[Node, str | None] = {}
        for node, obstacle in level.items():
            if node.name == "reduce_sum":
                if obstacle:
                    return f"its statistics pass through {obstacle}"
                return "it is not (x - mean) / sqrt(variance + epsilon)"
            obstacle = obstacle or (None if node.name in EXPANDABLE else node.name)
            earlier |= {value.node: obstacle for value in node.inputs if value.node}
        level = earlier
    return None
