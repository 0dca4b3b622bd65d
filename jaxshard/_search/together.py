"""Chooses one mesh for several functions, and the shardings of the arrays that they share.

The functions' graphs are joined, each weighted by how often it runs, and solved as one problem. All
their state is in memory throughout, so each function has only the rest of the budget:

    │ activations │                         │
    │ of training │ temporaries of decoding │
    ├─────────────┴─────────────────────────┤
    │ weights, optimizer's state and cache  │
       1 update       200 decoding steps

The answer is a `Frame` for each function. Within its frame, each is then searched for as usual.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxshard._machine.topology import LogicalMesh
from jaxshard._program.graph import Phase
from jaxshard._program.program import Leaf, Program
from jaxshard._sharding.analysis.batch import batch_arguments
from jaxshard._sharding.backends import BACKENDS
from jaxshard._sharding.decisions import Decisions
from jaxshard._sharding.join import SharedArray, Subprogram, join_graphs
from jaxshard._sharding.mesh_search import MeshSearch
from jaxshard._sharding.model import Model, build_model

from .attempts import Attempts, Choices
from .frames import Fixed, Frame
from .job import Job
from .program_proposers import first_program
from .programs import ProgramVariants
from .search import search

_WORTH_MOVING = 0.02
"""Shared arrays are moved between functions only to save this share of the job's time. One sharding
for all is simpler, and its cost does not depend on the order of the calls."""


class Member(NamedTuple):
    """One of the functions that are planned together."""

    job: Job
    runs: float
    inputs: tuple[int, ...]
    """For each argument, a number that is equal wherever the same array is taken or returned. The
    numbers start from 0, and leave no gaps. `outputs` has the same for each result."""
    outputs: tuple[int, ...]

    @property
    def programs(self) -> ProgramVariants:
        assert self.job.programs is not None
        return self.job.programs

    @property
    def program(self) -> Program:
        return self.programs.trace(self.job.first.layers)

    def leaves(self) -> Iterator[tuple[int, Leaf]]:
        """Yields each argument and result, with its number."""
        return zip((*self.inputs, *self.outputs), (*self.program.arguments, *self.program.results))


def frames_of(members: Sequence[Member]) -> tuple[Frame, ...]:
    """Returns the `Frame` of each member under which the whole job is fastest."""
    choices = [next(first_program(member.job, Attempts())) for member in members]
    joint = _Joint(members, choices)
    if joint.is_short_of_memory:
        # The best shardings depend on what is recomputed, which each function finds out alone.
        leaner = list(map(joint.choices_alone, members, choices))
        joint = joint if leaner == choices else _Joint(members, leaner)
    if any(each.is_moved for frame in joint.frames for each in frame.arguments):
        still = _Joint(members, joint.choices, joint.frames[0].mesh, may_move=False)
        if still.fits >= joint.fits and joint.seconds > (1 - _WORTH_MOVING) * still.seconds:
            return still.frames
    return joint.frames


class _Joint:
    """The members' graphs under some `choices` of rewrites, joined and solved."""

    def __init__(
        self,
        members: Sequence[Member],
        choices: Sequence[Choices],
        mesh: LogicalMesh | None = None,
        may_move: bool = True,
    ) -> None:
        self._members, self.choices, job = members, choices, members[0].job
        self._models = [member.programs.model(own) for member, own in zip(members, choices)]
        self._uses = defaultdict[int, list[tuple[Member, Leaf]]](list)
        for member in members:
            for array, leaf in member.leaves():
                self._uses[array].append((member, leaf))
        self._leaves = {array: uses[0][1] for array, uses in self._uses.items()}
        self._names = _names_of(members)
        self._state = set().union(*map(_state_of, members, self._models))
        parts = [self._part(*pair, may_move) for pair in zip(members, self._models)]
        graph, spans = join_graphs(parts, list(map(self._array, range(len(self._leaves)))))
        self._offsets = [sum(len(op.results) for op in graph.ops[: span.start]) for span in spans]

        batch: list[int | None] = [None] * len(graph.tensors)
        for member, model, offset in zip(members, self._models, self._offsets):
            batch[offset : offset + len(model.batch)] = model.batch
            for array, argument in zip(member.inputs, model.graph.arguments):
                batch[array] = model.batch[argument.value]
        targets = [member.programs.target for member in members]
        model = build_model(graph, BACKENDS[targets[0].topology.hardware.platform], batch)
        meshes = MeshSearch(
            model,
            targets[0].topology,
            next(filter(None, (target.fixed_mesh() for target in targets)), mesh),
            job.report,
            has_overlap_options=all(own.has_overlap_options for own in choices),
        )
        budget, limits = min(member.job.budget for member in members), job.limits(False)
        found = meshes.fitting(budget, limits)
        solved = found.best or meshes.from_lowest_peak(budget, limits, found.bound)
        self.fits, self.seconds = solved.solution.peak <= budget, solved.seconds
        self.is_short_of_memory = found.budget_binds or not self.fits
        self._decisions = Decisions(model, solved)
        self.frames = tuple(map(self._frame, range(len(members))))

    def choices_alone(self, member: Member, choices: Choices) -> Choices:
        """The rewrites with which `member` is fastest, in the memory that the others' state leaves.
        A function with no backward pass has little to gain, so it is searched only if need be."""
        phases = (op.phase for op in member.programs.model(choices).graph.ops)
        if self.fits and Phase.BACKWARD not in phases:
            return choices
        others = (self._leaves[array] for array in self._state - {*dict(member.leaves())})
        waiting = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in others)
        budget = max(member.job.budget - waiting // len(member.programs.target.topology), 1)
        best = search(replace(member.job, budget=budget, may_pad=False)).best.choices
        return replace(best, mesh=None, seeks_lowest_peak=False)

    def _part(self, member: Member, model: Model, may_move: bool) -> Subprogram:
        """An array may be moved for a function that only reads it, and that runs several times for
        each run of some other function."""
        rarer = max((other.runs for other in self._members if other.runs < member.runs), default=0)
        theirs = self._arrays_of_others(member)
        movable = [
            position
            for position, (array, leaf) in enumerate(zip(member.inputs, member.program.arguments))
            if may_move and rarer and array in theirs and array in self._state
            if leaf.shape and leaf.pin is None and not (leaf.donated or array in member.outputs)
        ]
        return Subprogram(model.graph, member.runs, member.inputs, member.outputs, movable, rarer)

    def _array(self, array: int) -> SharedArray:
        uses = self._uses[array]
        pin = next((leaf.pin for _, leaf in uses if leaf.pin is not None), None)
        # A function that updates an array, and is not given it to overwrite, holds two of it.
        is_copied = any(
            array in m.inputs
            and array in m.outputs
            and not m.program.arguments[m.inputs.index(array)].donated
            for m, _ in uses
        )
        return SharedArray(self._leaves[array].path, 1 + is_copied, pin)

    def _frame(self, number: int) -> Frame:
        member, decisions = self._members[number], self._decisions
        origins, program = decisions.model.grouping.origins, member.program
        relied_on = self._arrays_of_others(member) | (
            self._state if len(self._members) > 1 else set()
        )

        def fixed(leaf: Leaf, array: int, value: int) -> Fixed:
            layout, home = (decisions.spec(origins[v])[: len(leaf.shape)] for v in (value, array))
            return Fixed(leaf.path, layout, self._names[array], is_moved=layout != home)

        values = (x.value + self._offsets[number] for x in self._models[number].graph.arguments)
        taken = [x for x in zip(program.arguments, member.inputs, values) if x[1] in relied_on]
        returned = zip(program.results, member.outputs, member.outputs)
        moved = {array for leaf, array, value in taken if fixed(leaf, array, value).is_moved}
        waiting = self._state - {*member.inputs, *member.outputs} | moved
        return Frame(
            decisions.solved.mesh,
            tuple(fixed(*each) for each in taken),
            tuple(fixed(*each) for each in returned if each[1] in relied_on),
            member.runs,
            sum(
                decisions.shard_bytes(origins[x]) for x in waiting if not self._leaves[x].is_on_host
            ),
            self._move_seconds({value for _, array, value in taken if array in moved}),
        )

    def _arrays_of_others(self, member: Member) -> set[int]:
        return {array for x in self._members if x is not member for array, _ in x.leaves()}

    def _move_seconds(self, arguments: set[int]) -> float:
        """The time of the moves that lead to these values, each a function's argument."""
        decisions, ops = self._decisions, self._decisions.model.graph.ops
        copies = {ops[decisions.producers[value]].operands[0] for value in arguments}
        moves = {decisions.producers[value] for value in copies}
        return sum(
            max(ops[index].repeats for index in moves) * decisions.reshard_seconds(reshard)
            for edge, (reshard, _) in zip(decisions.model.grouping.edges, decisions.model.reshards)
            if edge.value in copies or any(user in moves for user, _ in edge.uses)
        )


def _names_of(members: Sequence[Member]) -> dict[int, str]:
    """Names each array by the first call that takes it, and by its path there. If no call takes an
    array, the call that returns it counts."""
    taken = [zip(member.inputs, member.program.arguments) for member in members]
    returned = [zip(member.outputs, member.program.results) for member in members]
    names: dict[int, str] = {}
    for number, pairs in *enumerate(taken), *enumerate(returned):
        for array, leaf in pairs:
            names.setdefault(array, f"calls[{number}]: {leaf.path}")
    return names


def _state_of(member: Member, model: Model) -> set[int]:
    """The arrays that stay on the devices between the member's calls: all but its batch."""
    batch = set(batch_arguments(model.graph, model.batch))
    return {a for a, x in zip(member.inputs, model.graph.arguments) if x.value not in batch}
