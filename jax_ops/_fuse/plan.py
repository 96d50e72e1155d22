"""A traced function with its matches, and how it is run with the kernels in their place."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jax_ops._core import unpromised
from jax_ops._fuse import convolutions, norms
from jax_ops._fuse.graph import ANCHORS, Graph, Node, holds
from jax_ops._fuse.matches import Findings, Match, NearMiss
from jax_ops._fuse.schedule import Step, schedule

# Beside `shard_map`, the primitives whose bodies are searched, with the parameters that hold them.
_BODIES = {
    "scan": ["jaxpr"],
    "while": ["cond_jaxpr", "body_jaxpr"],
    "cond": ["branches"],
    "jit": ["jaxpr"],
    "remat2": ["jaxpr"],
}
_OWN_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"


class Plan:
    def __init__(self, jaxpr: Any) -> None:
        self.graph, self.findings = Graph(jaxpr), Findings()
        norms.find(self.graph, self.findings)
        convolutions.find(self.graph, self.findings)
        self._bodies: dict[Node, dict[str, list[Plan]]] = {}
        for node in self.graph.nodes:
            if node.name == "shard_map" and holds(node.equation, ANCHORS):
                self._bodies[node] = {"jaxpr": [_plan_for_one_shard(node)]}
            elif node.name in _BODIES and holds(node.equation, ANCHORS):
                self._bodies[node] = {
                    name: [Plan(body) for body in _as_sequence(node.params[name])]
                    for name in _BODIES[node.name]
                }
            elif node.name in _OWN_DERIVATIVES:
                reason = "it lies in a function with a derivative of its own"
                for primitive, (kind, _) in convolutions.MATCHERS.items():
                    if holds(node.equation, {primitive}):
                        self.findings.near_misses.append(NearMiss(kind, node, reason))

    def found(self) -> Iterator[Match | NearMiss]:
        """In the order of the program, with what its loops and branches hold."""
        by_node = collections.defaultdict[Node, list[Match | NearMiss]](list)
        found: list[Match | NearMiss] = [*self.findings.matches, *self.findings.near_misses]
        for each in found:
            by_node[each.anchor].append(each)
        for node in self.graph.nodes:
            yield from by_node[node]
            for plan in self._plans_in(node):
                yield from plan.found()

    def _plans_in(self, node: Node) -> list["Plan"]:
        return [plan for plans in self._bodies.get(node, {}).values() for plan in plans]

    @functools.cached_property
    def changes_anything(self) -> bool:
        inner = (plan for node in self._bodies for plan in self._plans_in(node))
        return bool(self.findings.matches) or any(plan.changes_anything for plan in inner)

    def run(self, *arguments: Any) -> list[Any]:
        arrays = self.graph.constants | dict(zip(self.graph.arguments, arguments, strict=True))
        steps = schedule(self.graph, self.findings.matches)
        last_users = {value: step for step in steps for value in step.inputs}
        for step in steps:
            with unpromised.in_place_of(*_equations_of(step)):
                if isinstance(step, Match):
                    results = step.run(arrays)
                else:
                    results = self._run_node(step, [arrays[value] for value in step.inputs])
            arrays.update(zip(step.outputs, results, strict=True))
            # Without `jit`, these are real arrays, which must not all stay in memory.
            for value in step.inputs:
                if last_users[value] is step and not value.is_result:
                    arrays.pop(value, None)
        return [arrays[value] for value in self.graph.results]

    def _run_node(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        equation, params = node.equation, node.params
        if not any(plan.changes_anything for plan in self._plans_in(node)):
            return unpromised.run_equation(equation, *operands)
        bodies = self._bodies[node]
        if node.name == "remat2":
            options = {name: params[name] for name in ("prevent_cse", "policy")}
            return jax.checkpoint(bodies["jaxpr"][0].run, **options)(*operands)
        if node.name == "shard_map":
            specs = params["in_specs"], params["out_specs"]
            return _mapped(node, lambda *own: tuple(bodies["jaxpr"][0].run(*own)), *specs)(
                *operands
            )
        changed = {}
        for name, plans in bodies.items():
            jaxprs = tuple(plan._traced_again() for plan in plans)
            changed[name] = jaxprs if isinstance(params[name], tuple) else jaxprs[0]
        return unpromised.run_equation(equation.replace(params=params | changed), *operands)

    def _traced_again(self) -> Any:
        return jax.make_jaxpr(self.run)(*(value.aval for value in self.graph.arguments))


def _mapped(node: Node, body: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
    """Over the same axes as the node's own `shard_map`."""
    return jax.shard_map(
        body,
        mesh=node.params["mesh"],
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=node.params["newly_manual_axes"],
        check_vma=node.params["check_vma"],
    )


def _plan_for_one_shard(node: Node) -> Plan:
    """The matchers trace parts of the body, whose types mean something only under its mesh."""
    plans = []

    def body() -> tuple[()]:
        plans.append(Plan(node.params["jaxpr"]))
        return ()

    with node.equation.ctx.manager:
        jax.make_jaxpr(_mapped(node, body, (), ()))()
    return plans[0]


def _as_sequence(bodies: Any) -> Sequence[Any]:
    return bodies if isinstance(bodies, tuple) else [bodies]


def _equations_of(step: Step) -> list[Any]:
    node = step.anchor if isinstance(step, Match) else step
    return [node.equation, *node.calls]
