"""A pipelined step as one list of instructions: run a routine, or send arrays to another stage.

Arrays live in numbered *slots*, each of which is on one stage and is written once. An array is sent
as soon as it is made, so that the transfer overlaps all the work before the array is used.
`memory_timeline` follows the slots through the list to find each stage's memory at every
instruction.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Var

from ..layers.recompute import Recompute
from ..routines.routine import Routine, RoutineCall
from ..routines.split import SplitStep
from ..tasks import Phase, Schedule, Task


class Slot(NamedTuple):
    """One array on one stage. A jaxpr variable may have one `Slot` per microbatch and stage."""

    var: Var
    stage: int


class Instruction(NamedTuple):
    """A program call on `stage`, or a transfer to `stage`. Arrays are named by slot number."""

    routine: Routine | None
    """The program to call. `None` means a transfer, which copies each input to its output."""
    stage: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    freed: tuple[int, ...] = ()
    """The numbers of the arrays to free afterwards, since no later instruction reads them."""


@dataclass(frozen=True)
class InstructionList:
    """A whole pipelined step, as instructions that read and write numbered arrays, the `slots`."""

    slots: tuple[Slot, ...]
    arguments: tuple[int, ...]
    """The index in `slots` of each argument. A stack of layers has an entry for each layer."""
    constants: Mapping[int, Any]
    """The value of each slot that holds a constant, or the number of a microbatch."""
    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    tasks: tuple[tuple[int, ...], ...]
    """For each nonempty task of the schedule, the indices in `instructions` of the task's calls."""

    def routines(self, sizes: Sequence[int]) -> list[tuple[Routine, int]]:
        """The distinct programs that the instructions call, in the order of their first use.

        `sizes` has each stage's number of devices. A program is listed once for each size of stage
        that runs it, and is paired with the first stage of that size.
        """
        calls = ((each.routine, each.stage) for each in self.instructions if each.routine)
        return list(dict.fromkeys((routine, sizes.index(sizes[stage])) for routine, stage in calls))

    def runs(self, schedule: Schedule) -> dict[tuple[Routine, int], int]:
        """Counts the calls of each program on each stage under `schedule`, given that these are the
        instructions of its `outline`."""
        scale = schedule.microbatches / schedule.outline.microbatches
        looped = {position for task in self.tasks for position in task}
        counts: dict[tuple[Routine, int], float] = defaultdict(float)
        for position, (routine, stage, *_) in enumerate(self.instructions):
            if routine is not None:
                counts[routine, stage] += scale if position in looped else 1
        return {key: round(count) for key, count in counts.items()}


def list_instructions(
    split: SplitStep, schedule: Schedule, chunks: Sequence[int], recompute: Sequence[Recompute]
) -> InstructionList:
    """Flattens a step into program calls and transfers between stages, in the order of `schedule`.

    `chunks` has each layer's chunk of the model, and `recompute` says what each layer recomputes.
    """
    stages = [schedule.chunk_stages[chunk] for chunk in chunks]
    slots = _Slots(split)
    arguments = [
        slots.write(v, None, stages[split.homes[v]]) for p in split.arguments for v in p.vars
    ]
    runs = []
    for call, task in _runs(split, schedule, chunks, recompute):
        stage, microbatch = stages[call.layer], None if task is None else task.microbatch
        inputs = tuple([slots.read(var, microbatch, stage) for var in call.inputs])
        outputs = tuple([slots.write(var, microbatch, stage) for var in call.outputs])
        runs.append((Instruction(call.routine, stage, inputs, outputs), task))
    results = [
        slots.read(var, None, stages[split.homes[split.carried.get(var, var)]])
        for pieces in split.results
        for var in pieces.vars
    ]
    instructions, tasks = list(slots.sends(arguments)), defaultdict(list)
    for run, task in runs:
        tasks[task].append(len(instructions))
        instructions += [run, *slots.sends(run.outputs)]
    return InstructionList(
        tuple(slots.all),
        tuple(arguments),
        slots.constants,
        _with_frees(instructions, results),
        tuple(results),
        tuple(tuple(own) for task, own in tasks.items() if task),
    )


def _runs(
    split: SplitStep, schedule: Schedule, chunks: Sequence[int], recompute: Sequence[Recompute]
) -> Iterator[tuple[RoutineCall, Task | None]]:
    """Yields the step's program calls in order. Each is paired with its `Task`, or with `None`."""
    calls: dict[tuple[Phase, int], list[RoutineCall]] = defaultdict(list)
    for layer, (chunk, option) in enumerate(zip(chunks, recompute)):
        for phase, call in split.passes(layer, option, Phase.WEIGHT in schedule.phases).items():
            if phase is Phase.FORWARD:
                calls[phase, chunk].append(call)
            else:
                calls[phase, chunk].insert(0, call)
    yield from ((call, None) for call in split.before)
    for task in schedule.tasks:
        yield from ((call, task) for call in calls[task.phase, task.chunk])
    yield from ((call, None) for call in split.after)


class _Slots:
    """Numbers a step's arrays as they are written and read, and records the transfers needed."""

    def __init__(self, split: SplitStep) -> None:
        self._split = split
        self.all: list[Slot] = []
        self._latest: dict[tuple[Var, int | None], int] = {}
        self.constants: dict[int, Any] = {}
        self._values, self._constant = split.constants, functools.cache(self._new_constant)
        self._copies: dict[int, dict[int, int]] = defaultdict(dict)
        """`_copies[slot][stage]` is the slot into which that array is sent on that stage."""

    def write(self, var: Var, microbatch: int | None, stage: int) -> int:
        slot = self._latest[self._name(var, microbatch)] = self._new(var, stage)
        return slot

    def read(self, var: Var, microbatch: int | None, stage: int) -> int:
        slot = self._latest.get(self._name(var, microbatch))
        if slot is None:  # Each stage has its own copy of a constant, from the start.
            return self._constant(var, microbatch if var is self._split.index else None, stage)
        if self.all[slot].stage != stage and stage not in self._copies[slot]:
            self._copies[slot][stage] = self._new(var, stage)
        return self._copies[slot].get(stage, slot)

    def sends(self, slots: Sequence[int]) -> Iterator[Instruction]:
        """Yields the transfers that bring the arrays in `slots` to the stages that read them."""
        pairs = defaultdict(list)
        for slot in slots:
            for stage, copy in self._copies.get(slot, {}).items():
                pairs[self.all[slot].stage, stage].append((slot, copy))
        for (_, stage), own in pairs.items():
            yield Instruction(None, stage, *zip(*own))

    def _new(self, var: Var, stage: int) -> int:
        self.all.append(Slot(var, stage))
        return len(self.all) - 1

    def _new_constant(self, var: Var, microbatch: int | None, stage: int) -> int:
        slot = self._new(var, stage)
        self.constants[slot] = self._values[var] if microbatch is None else np.int32(microbatch)
        return slot

    def _name(self, var: Var, microbatch: int | None) -> tuple[Var, int | None]:
        return var, None if var in self._split.homes else microbatch


def _with_frees(instructions: list[Instruction], results: list[int]) -> tuple[Instruction, ...]:
    """Returns `instructions` with their `freed` fields filled in. `results` are never freed."""
    read_later, listed = set(results), []
    for instruction in reversed(instructions):
        freed = {*instruction.inputs, *instruction.outputs} - read_later
        listed.append(instruction._replace(freed=tuple(freed)))
        read_later |= freed
    return tuple(listed[::-1])


class MemoryTimeline(NamedTuple):
    """The memory of each stage of a pipeline, at each instruction of a step."""

    lifetimes: np.ndarray
    """For each slot (a numbered array), the range of instructions during which it is live."""
    totals: np.ndarray
    """The bytes in use on one device, indexed by stage and then by instruction."""

    def live(self, time: int) -> Iterator[int]:
        """Returns the numbers of the arrays that are live during instruction number `time`."""
        starts, stops = self.lifetimes.T
        return iter(np.flatnonzero((starts <= time) & (time < stops)).tolist())


def memory_timeline(
    listing: InstructionList,
    size_of: Callable[[Slot], int],
    working_bytes: Callable[[Routine, int], float],
) -> MemoryTimeline:
    """Adds up each stage's memory at each instruction: the live arrays, plus temporaries.

    `size_of` gives an array's bytes on one device, and `working_bytes` gives the bytes of a
    program's temporaries on a stage.
    """
    end, stages = len(listing.instructions) + 1, np.array([slot.stage for slot in listing.slots])
    sizes = np.array(list(map(functools.cache(size_of), listing.slots)), dtype=float)
    starts, stops = [0] * len(sizes), [end] * len(sizes)
    working, overwritten = np.zeros((stages.max(initial=0) + 1, end)), dict[int, int]()
    for time, (routine, stage, inputs, outputs, freed) in enumerate(listing.instructions):
        for slot in outputs:
            starts[slot] = time
        for slot in freed:
            stops[slot] = time + 1
        if routine is not None:
            working[stage, time] = working_bytes(routine, stage)
            overwritten |= {inputs[position]: time for position in routine.in_place.values()}
    for slot in (*listing.arguments, *listing.constants):  # The caller holds on to these.
        stops[slot] = end
    for slot, time in overwritten.items():
        stops[slot] = time
    changes, lifetimes = np.zeros((len(working), end + 1)), np.array([starts, stops]).T
    np.add.at(changes, (stages[:, None], lifetimes), np.outer(sizes, [1, -1]))
    return MemoryTimeline(lifetimes, changes.cumsum(axis=1)[:, :end] + working)
