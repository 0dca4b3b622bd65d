"""Chooses the constraints that make XLA follow a solution.

Only the edges of groups, and the operands of ops that could be partitioned in several ways, are
constrained. Within a group there is one way to propagate.
"""

from collections import Counter

from .._graph.annotations import Annotations, Chain, Constraint, LocalOp
from .._graph.records import Kind
from .._machine.network import CollectiveKind
from .._model.groups import Link, Place, Use
from .decisions import Decisions

_PROPAGATING = {Kind.ELEMENTWISE, Kind.BROADCAST, Kind.ALIAS}
_REDUCTIONS = {CollectiveKind.ALL_REDUCE, CollectiveKind.REDUCE_SCATTER}


def annotations_of(decisions: Decisions) -> Annotations:
    graph, grouping = decisions.model.graph, decisions.model.grouping
    chains: dict[Use, Chain] = {}
    times_taken: Counter[tuple[int, Chain]] = Counter()
    for link in grouping.links:
        chain = _extend(chains.get(link.uses[0], ()), link, decisions, times_taken)
        chains.update(dict.fromkeys(link.uses, chain))

    local_ops = []
    for index, (op, member) in enumerate(zip(graph.ops, grouping.members)):
        if op.kind in _PROPAGATING:
            continue
        specs = tuple(
            decisions.spec(Place(member.group, view, graph.tensors[value]))
            for value, view in zip(op.operands, member.operands)
        )
        for position, spec in enumerate(
            specs[:1] if op.kind in (Kind.STORE, Kind.RESULT) else specs
        ):
            chains.setdefault((index, position), (spec,))
        if op.rule.manual and any(axes for spec in specs for axes in spec):
            results = tuple(decisions.spec(grouping.origins[value]) for value in op.results)
            local_ops.append(LocalOp(index, specs, results))

    # A scalar has one layout.
    constraints = [Constraint(*use, chain) for use, chain in sorted(chains.items()) if chain[0]]
    return Annotations(graph.fingerprint, tuple(constraints), tuple(local_ops))


def _extend(
    chain: Chain, link: Link, decisions: Decisions, times_taken: Counter[tuple[int, Chain]]
) -> Chain:
    steps = decisions.steps(link)
    reductions = [step for step in steps if step.kind in _REDUCTIONS]
    if reductions:
        # A partial sum has no name. XLA settles it on the way to the first constraint.
        chain = (decisions.named(reductions[-1].after),)
    chain = chain or (decisions.spec(link.source),)
    moves = steps[len(reductions) :]
    onward = tuple(decisions.named(step.after) for step in moves)
    if any(step.kind for step in moves):
        key = link.value, chain + onward
        times_taken[key] += 1
        chain += (None, chain[-1]) * (times_taken[key] - 1)
    return chain + onward
