"""The order in which a graph's nodes and matches run.

A match gives several values at once, and some may be wanted early: Flax updates its running
averages before it normalises. The original nodes compute whatever a match cannot give in time.
"""

import math
from collections.abc import Sequence

from jax_ops._fuse.graph import Graph, Node, Value
from jax_ops._fuse.matches import Match

Step = Node | Match


def schedule(graph: Graph, matches: Sequence[Match]) -> list[Step]:
    """Near to the program's own order, and with its effects in exactly that order."""
    steps = _Steps(graph, matches)
    needed = steps.needed_for(graph)
    effects = [node for node in reversed(graph.nodes) if node.equation.effects]
    for node in graph.nodes:
        next_effect = effects[-1].position if effects else math.inf
        if node.equation.effects:
            steps.reach(node.inputs, before=next_effect)
            steps.take(effects.pop())
        else:
            steps.reach([value for value in node.outputs if value in needed], before=next_effect)
    return steps.taken


class _Steps:
    def __init__(self, graph: Graph, matches: Sequence[Match]) -> None:
        self.taken: list[Step] = []
        self._ready = {*graph.arguments, *graph.constants}
        self._matches = {value: match for match in matches for value in match.outputs}
        self._ends = {match: max(node.position for node in match.nodes) for match in matches}

    def needed_for(self, graph: Graph) -> set[Value]:
        """If every match is used."""
        waiting = [*graph.results]
        waiting += [value for node in graph.nodes if node.equation.effects for value in node.inputs]
        needed: set[Value] = set()
        while waiting:
            value = waiting.pop()
            if value not in needed and (step := self._matches.get(value) or value.node):
                needed.add(value)
                waiting += step.inputs
        return needed

    def take(self, step: Step) -> None:
        self.taken.append(step)
        self._ready.update(step.outputs)

    def reach(self, values: Sequence[Value], before: float) -> None:
        """Takes the steps that these need, without any match that ends after that position."""
        stack = list(values)
        begun: dict[Match, int] = {}  # How deep the stack was.
        while stack:
            if (value := stack[-1]) in self._ready:
                stack.pop()
                continue
            match = self._matches.get(value)
            step: Step | None = value.node
            # Deeper in the stack, a match would be waiting for one of its own values.
            if (
                match
                and self._ends[match] < before
                and begun.setdefault(match, len(stack)) == len(stack)
            ):
                step = match
            assert step is not None
            if missing := [own for own in step.inputs if own not in self._ready]:
                stack += reversed(missing)
            else:
                self.take(step)
