"""Finds the lazy tensor of each destination: forwards for a load, backwards for a save."""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxshard._collector import collector_paused

from .._problems import Problems, Refusal
from .._rules.reverse import reversed_statement
from .._rules.statements import Statement, Type
from .boxes import whole
from .following import Follower, Kinship, followed
from .scope import Scope
from .short_names import SUFFIX, other_spellings
from .tensors import Hole, LazyTensor

Types = Mapping[str, Type]


class Resolution(NamedTuple):
    tensors: dict[str, LazyTensor]
    missing: list[str]
    """The destinations for which nothing was found."""

    @property
    def added(self) -> list[str]:
        """The destinations that a statement such as `_ -> b` leaves with no source at all."""
        return [
            key
            for key, tensor in self.tensors.items()
            if {part.key for part in tensor.parts(whole(tensor.shape))} == {None}
        ]


@collector_paused()
def forwards(
    statements: Sequence[Statement], sources: Types, wanted: Types, problems: Problems
) -> Resolution:
    scope = Scope(sources, wanted, problems, is_backwards=False).run(statements)
    _check_spelling(scope, sources, wanted, problems)
    return _destinations(scope, sources, wanted, problems, may_lack=False)


def _check_spelling(scope: Scope, sources: Types, wanted: Types, problems: Problems) -> None:
    """Reports a likely typo such as `w^T -> W`, which would silently load `w` untransposed."""
    read = {name.text for statement in scope.applied for name in statement.inputs}
    fills = {
        old: key for key, old in other_spellings(sources, wanted).items() if key not in sources
    }
    for statement in (s for s in scope.applied if len(s.inputs) == len(s.outputs) == 1):
        old, new = statement.inputs[0].text, statement.outputs[0].text
        is_unused = new not in wanted and new not in read
        key = fills.get(old, old)
        if old.removesuffix(SUFFIX) in scope.lengthened:
            old = old.removesuffix(SUFFIX)
        if (
            is_unused
            and key in wanted
            and key not in scope.written
            and difflib.get_close_matches(new.lower(), [old.lower()], cutoff=0.8)
        ):
            problems.add(f"{statement.place}: {new} is no destination. Did you mean {old}?")


@collector_paused()
def backwards(
    statements: Sequence[Statement], sources: Types, originals: Types | None, problems: Problems
) -> Resolution:
    """Runs the statements in reverse, so `sources` are the tensors on their right-hand sides.

    If the `originals` are known, the statements first run forwards on those, to learn the shapes
    and dtypes that they do not state.
    """
    if originals is not None:
        statements = Scope(originals, sources, problems, is_backwards=False).run(statements).applied
        if problems.found:
            return Resolution({}, [])
    turned = list(_turned(statements, problems))
    scope = Scope(sources, originals or {}, problems, is_backwards=True).run(turned)
    if originals is not None:
        return _destinations(scope, sources, originals, problems, may_lack=True)
    return Resolution(_with_state(scope, sources, problems), [])


def _turned(statements: Sequence[Statement], problems: Problems) -> Iterator[Statement]:
    for statement in reversed(statements):
        try:
            yield reversed_statement(statement)
        except Refusal as refusal:
            problems.add(f"{statement.place}: {refusal}", (name.text for name in statement.inputs))


def _destinations(
    scope: Scope, sources: Types, wanted: Types, problems: Problems, may_lack: bool
) -> Resolution:
    """The tensor of each `wanted` key, checked. If `may_lack`, a key with no source is a hole."""
    follower = Follower(sorted(scope.written, key=lambda name: name not in wanted), wanted)
    tensors, missing, spellings = {}, [], other_spellings(sources, wanted)
    for key, kind in wanted.items():
        if scope.is_excused(key):
            continue
        tensor, origin = scope.tensors.get(key), scope.written.get(key, "the source")
        if tensor is None and key in spellings and key not in scope.dropped:
            tensor = scope.tensors.get(spellings[key])
            origin = scope.written.get(spellings[key], origin)
        kin = None if key in scope.written else follower.weight_of(key)
        if kin and scope.is_excused(kin[0]):
            continue
        if kin and (weight := scope.tensors[kin[0]]).shape == kind.shape:
            try:
                tensor, origin = followed(weight, kin[1], sources, kind), f"following {kin[0]}"
            except Refusal as refusal:
                if not may_lack:
                    missing.append(key)
                    problems.add(f"{key} follows {kin[0]}, but {refusal}")
                    continue
                tensor = None
        if tensor is None and not may_lack:
            missing.append(key)
            nearest = problems.nearest(key, scope.tensors)
            problems.add(f"{key} has no source.{nearest} Map one to it, or write '_ -> {key}'.")
        elif tensor is not None and tensor.type != kind:
            problems.add(
                f"{key} must be {kind}, but is {tensor.type} from {origin}. "
                + _advice(tensor.type, kind)
            )
        else:
            tensors[key] = tensor or Hole(*kind)
    return Resolution(tensors, missing)


def _advice(found: Type, wanted: Type) -> str:
    if found.shape == wanted.shape:
        return f'Cast it with dtype="{wanted.dtype}".'
    if found.shape[::-1] == wanted.shape:
        return "Transpose it with ^T."
    if len(found.shape) == len(wanted.shape) and all(map(int.__le__, found.shape, wanted.shape)):
        return "It would not be fully covered: join more to it, or fill it up with pad=."
    return "Change its shape with reshape=, permute=, trim= or a split."


def _with_state(scope: Scope, sources: Types, problems: Problems) -> dict[str, LazyTensor]:
    """The tensors left after a backward run, with each weight's state mapped as the weight was."""
    tensors = dict(scope.tensors)
    follower = Follower((key for key in sources if key in scope.dropped), sources)
    kinships: dict[str, list[Kinship]] = defaultdict(list)
    for key in [key for key in tensors if key not in scope.written]:
        if (kin := follower.weight_of(key)) and sources[kin[0]].shape == sources[key].shape:
            kinships[kin[0]].append(kin[1])
            del tensors[key]
    for name in scope.written:
        weight = scope.tensors[name]
        keys = (part.key for part in weight.parts(whole(weight.shape)) if part.key)
        for kinship in dict.fromkeys(kinship for key in keys for kinship in kinships[key]):
            try:
                tensors[kinship.keys(name)[0]] = followed(weight, kinship, sources, None)
            except Refusal as refusal:
                problems.add(f"{kinship.keys(name)[0]} follows {name}, but {refusal}")
    return tensors
