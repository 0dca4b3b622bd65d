"""The options of `autoshard`, checked when the decorator is applied. Nothing here starts a
backend."""

import difflib
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxshard._machine.hardware import Hardware, hardware_named
from jaxshard._machine.topology import Device
from jaxshard._pipeline.layers.recompute import Range, parse_ranges
from jaxshard._pipeline.placement import Placement
from jaxshard._pipeline.schedules import DEFAULT_SCHEDULE, SCHEDULES
from jaxshard._plan.plan import Plan
from jaxshard._program.graph import WhileTrips
from jaxshard._program.specs import AnyMesh
from jaxshard._search.frames import Frame
from jaxshard._units import parse_bytes


@dataclass(frozen=True)
class PipelineOptions:
    """The options that ask for a pipeline, or for whole layers to be recomputed."""

    stages: int | Literal["auto"] | None
    schedules: tuple[str, ...]
    chunks_per_stage: int | None
    recompute: tuple[Range, ...] | None
    layer_stages: tuple[int, ...] | None
    """The stage of each layer, if the user gave a placement."""
    device_groups: tuple[tuple[Device, ...], ...] | None
    """The devices of each stage, if the user's placement names devices."""

    @property
    def recomputes_layers(self) -> bool:
        """Whether the options ask for some layer to be recomputed."""
        return any(each.option != "none" for each in self.recompute or ())

    def may_be_whole(self, earlier: Plan | None) -> bool:
        """Whether the step may run with no pipeline. `earlier` is the plan that the user gave as
        `plan=` or `like=`, if any."""
        return self.stages in (1, "auto") if earlier is None else earlier.pipeline is None

    def applies(self, plan: Plan | None, like: Plan | None) -> bool:
        """Whether the function must be split into layers, for a pipeline or for recomputation."""
        if plan is not None:
            return bool(plan.layers)
        return self.stages is not None or (like is not None and like.pipeline is not None)

    def may_pipeline(self, earlier: Plan | None) -> bool:
        return self.stages != 1 if earlier is None else earlier.pipeline is not None


def parse_pipeline_options(
    stages: Any, schedule: Any, chunks_per_stage: Any, recompute: Any, placement: Any
) -> PipelineOptions:
    if not (stages is None or _is_count(stages) or (isinstance(stages, str) and stages == "auto")):
        raise ValueError(f'stages={stages!r} is not a positive integer or "auto".')
    stages = int(stages) if _is_count(stages) else stages
    layer_stages, groups = None, None
    if placement is not None:
        layer_stages, groups = _read_placement(placement)
        if stages not in (None, count := max(layer_stages) + 1):
            raise ValueError(
                f"stages={stages!r}, but the placement has {count}. Leave stages= out."
            )
        stages = count
    if stages is None and (schedule is not None or chunks_per_stage is not None):
        raise ValueError("schedule= and chunks_per_stage= are for a pipeline. Give stages= too.")
    if schedule is not None and schedule not in (*SCHEDULES, "auto"):
        close = difflib.get_close_matches(str(schedule).lower(), SCHEDULES, 1)
        raise ValueError(
            f"schedule={schedule!r} is not one of {', '.join(map(repr, SCHEDULES))} and 'auto'."
            + "".join(f" Did you mean {name!r}?" for name in close)
        )
    chunked = [name for name, policy in SCHEDULES.items() if policy.chunk_counts]
    if schedule is None:
        usual = "auto" if stages == "auto" else DEFAULT_SCHEDULE
        schedule = chunked[0] if chunks_per_stage else usual
    if chunks_per_stage is not None and (
        not _is_count(chunks_per_stage) or schedule not in (*chunked, "auto")
    ):
        choices = " or ".join(f'schedule="{name}"' for name in chunked)
        raise ValueError(
            f"chunks_per_stage={chunks_per_stage!r} must be a positive integer, with {choices}."
        )
    return PipelineOptions(
        stages=1 if stages is None and recompute is not None else stages,
        schedules=tuple(SCHEDULES) if schedule == "auto" else (schedule,),
        chunks_per_stage=chunks_per_stage,
        recompute=None if recompute is None else parse_ranges(recompute),
        layer_stages=layer_stages,
        device_groups=groups,
    )


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def _read_placement(
    placement: Any,
) -> tuple[tuple[int, ...], tuple[tuple[Device, ...], ...] | None]:
    """Returns the stage of each layer, and the devices of each stage if the placement has them."""
    if not isinstance(placement, Placement):
        raise TypeError(f"placement={placement!r} is not a jaxshard.Placement.")
    hosts, layers = placement.devices, (placement.input, *placement.hidden, placement.output)
    if all(isinstance(host, numbers.Integral) for host in hosts):
        if sorted(hosts) != list(range(len(hosts))):
            raise ValueError(
                f"The placement's stages, {sorted(hosts)}, must be numbered from 0 with no gap."
            )
        return tuple(map(int, layers)), None
    groups = tuple(
        tuple(np.array(h.devices if isinstance(h, Mesh) else h, object).flat) for h in hosts
    )
    devices = [device for group in groups for device in group]
    if not all(hasattr(device, "device_kind") for device in devices):
        raise TypeError(
            f"The placement is on {hosts}. autoshard needs JAX devices, groups of them, "
            "or stage numbers."
        )
    if len(set(devices)) < len(devices):
        raise ValueError(
            f"The placement's stages have {list(map(len, groups))} devices, {len(set(devices))} in "
            "all. Give no device to two stages."
        )
    return tuple(map(hosts.index, layers)), groups


DEFAULT_TIME_LIMIT = 120.0

_CONVENTION = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_PINS = ("in_shardings", "out_shardings")
_PIPELINING = ("stages", "schedule", "chunks_per_stage", "recompute", "placement")
OWN_OPTIONS = (
    *("mesh", "devices", "hardware", "memory_budget", "check_memory", "time_limit"),
    *("plan", "like", "carried", "pins", "ignore_pins", "ignore_remat"),
    *("offload", "host_memory_budget", "pad_state", "microbatches", "while_trips"),
    *_PIPELINING,
)
_OFFLOADS = ("activations", "all", "none")
_OTHER = ("compiler_options", "device", "backend", "keep_unused", "inline")


@dataclass(frozen=True)
class Options:
    """The options of `autoshard`, parsed. The docstring of `autoshard` describes them."""

    given: Mapping[str, Any]
    """All the options, as the user wrote them."""
    mesh: AnyMesh | None
    devices: tuple[Device, ...] | None
    hardware: Hardware | None
    memory_budget: int | None
    host_memory_budget: int | None
    offload: str
    check_memory: bool | None
    time_limit: float
    plan: Plan | None
    plans: tuple[Plan, ...]
    """If the user gave several plans as `plan=`, they are here, and the field `plan` is `None`.
    Each is for one signature."""
    like: Plan | None
    carried: Mapping[int, int] | None
    pins: Mapping[str, PartitionSpec]
    ignore_pins: bool
    ignore_remat: bool
    pad_state: bool
    microbatches: int | None
    while_trips: WhileTrips
    pipelining: PipelineOptions
    jit: Mapping[str, Any]
    """The options of `jax.jit` that were given."""
    is_propagated: bool = False
    """Whether to skip choosing shardings, and only model the cost of the user's own, as XLA
    propagates them through the function. `score` sets this."""
    is_absent: bool = False
    """Whether to plan for `hardware` alone, even if the function names devices that are here."""
    batch_axes: int | None = None
    """If this is n, every matmul splits its batch dimension over exactly the first n mesh axes.
    `tune` uses this to force a kind of parallelism, such as data parallelism."""
    has_default_overlap: bool = False
    """Whether to plan without `Backend.overlap_options`. `tune` uses this to time their effect."""
    splits_only_if_asked: bool = False
    """Whether the search may not choose a number of microbatches. With enough of them any batch
    would fit, so `largest_batch` sets this."""
    planned_microbatches: int | None = None
    """The number of microbatches in an earlier plan for this call. A pipeline keeps that number,
    and one program may take more."""
    frame: Frame | None = None
    """What `plan_together` has fixed, for a function that is part of a job."""
    idle_devices: int = 0
    """How many of the user's devices have been left out of `devices` and `hardware`, to be idle."""

    @property
    def convention(self) -> dict[str, Any]:
        """The options of `jax.jit` that say which arguments are static, and which are donated."""
        return {name: self.jit[name] for name in _CONVENTION if name in self.jit}

    def with_mesh_and_stages_of(self, plan: Plan) -> "Options":
        """Returns options that keep the mesh and stages of `plan`, but leave the shardings open."""
        stages = tuple(replace(stage, arguments=()) for stage in plan.stages)
        pipelining = self.pipelining
        if plan.pipeline is not None:
            chunks_per_stage = len(plan.pipeline.chunks) // len(stages)
            pipelining = replace(
                pipelining,
                stages=len(stages),
                schedules=(plan.pipeline.schedule,),
                chunks_per_stage=chunks_per_stage,
            )
        frame = self.like or replace(plan, stages=stages, _binding=None)
        kept = replace(self, planned_microbatches=plan._rewrites.microbatches)
        return replace(kept, plan=None, plans=(), like=frame, pipelining=pipelining)

    def with_argument_shardings_of(self, plan: Plan) -> "Options":
        """Returns options that keep the stages of `plan`, and the shardings of its arguments."""
        renewed = replace(
            self,
            like=plan,
            frame=self.frame or plan._frame,
            pipelining=replace(self.pipelining, stages=1) if plan.layers else self.pipelining,
            offload="all" if plan._rewrites.offloaded_state else self.offload,
            hardware=self.hardware or plan.hardware,
            memory_budget=self.memory_budget or plan.memory_budget,
        )
        return renewed.with_mesh_and_stages_of(plan)

    def with_recomputation_of(self, plan: Plan) -> "Options":
        """Returns options under which each layer recomputes what it does in `plan`."""
        if not plan.layers:
            return self
        ranges = tuple(Range(i, 1, layer.recompute) for i, layer in enumerate(plan.layers[1:-1]))
        return replace(self, pipelining=replace(self.pipelining, recompute=ranges))


def parse_options(given: Mapping[str, Any]) -> Options:
    own = {name: given.get(name) for name in OWN_OPTIONS}
    jit = {name: value for name, value in given.items() if name not in own}
    known = (*own, *_CONVENTION, *_PINS, *_OTHER)
    for name in jit:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"Its options are {', '.join(known)}."
            raise TypeError(f"autoshard has no option {name!r}. {hint}")
    if own["plan"] is not None and own["like"] is not None:
        raise ValueError("Give plan= to run a plan as it is, or like= to plan again, but not both.")
    _check_type("mesh", own["mesh"], Mesh | AbstractMesh, "a jax.sharding.Mesh")
    _check_type(
        "hardware",
        own["hardware"],
        str | os.PathLike | Hardware,
        'a name such as "h100:2x8", a path or a Hardware',
    )
    _check_type("carried", own["carried"], Mapping, "a dict from places in the result to argnums")
    hardware, budget, host = own["hardware"], own["memory_budget"], own["host_memory_budget"]
    pipelining = parse_pipeline_options(*(own[name] for name in _PIPELINING))
    devices = own["devices"] if jit.get("device") is None else [jit["device"]]
    if pipelining.device_groups is not None:
        if devices is not None or own["mesh"] is not None:
            raise ValueError("The placement names its devices, so leave devices= and mesh= out.")
        devices = [device for group in pipelining.device_groups for device in group]
    like, plans = _plan("like", own["like"]), _plans(own["plan"])
    if like is not None and pipelining.stages not in (None, "auto", len(like.stages)):
        raise ValueError(
            f"like= has {len(like.stages)} stages, not {pipelining.stages}. Leave one out."
        )
    return Options(
        given=given,
        mesh=own["mesh"],
        devices=_devices(devices),
        hardware=None if hardware is None else hardware_named(hardware),
        memory_budget=None if budget is None else parse_bytes(budget, "memory_budget"),
        host_memory_budget=None if host is None else parse_bytes(host, "host_memory_budget"),
        offload=_offload(own["offload"]),
        check_memory=None if own["check_memory"] is None else bool(own["check_memory"]),
        time_limit=parse_seconds(own["time_limit"]),
        plan=plans[0] if len(plans) == 1 else None,
        plans=plans if len(plans) > 1 else (),
        like=like,
        carried=own["carried"],
        pins=_pins(own["pins"]),
        ignore_pins=bool(own["ignore_pins"]),
        ignore_remat=bool(own["ignore_remat"]),
        pad_state=own["pad_state"] is None or bool(own["pad_state"]),
        microbatches=_microbatches(own["microbatches"]),
        while_trips=_while_trips(own["while_trips"]),
        pipelining=pipelining,
        jit={name: value for name, value in jit.items() if value is not None},
    )


def _microbatches(given: Any) -> int | None:
    if not (given is None or _is_count(given)):
        raise ValueError(f"microbatches={given!r} is not a positive integer.")
    return given and int(given)


def _while_trips(given: Any) -> WhileTrips:
    by_source = dict(given) if isinstance(given, Mapping) else {} if given is None else {"": given}
    for source, trips in by_source.items():
        is_number = isinstance(trips, numbers.Real) and not isinstance(trips, bool)
        if not (isinstance(source, str) and is_number and 0 < trips < math.inf):
            raise ValueError(
                f"while_trips={given!r} is not a positive number, or a dict of them such as "
                '{"model.py:12": 200}.'
            )
    return WhileTrips(tuple(sorted((source, float(n)) for source, n in by_source.items())))


def _check_type(option: str, value: object, kind: Any, expected: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{option}={value!r} is not {expected}.")


def _devices(given: Any) -> tuple[Device, ...] | None:
    if given is None:
        return None
    devices = tuple(np.array(given, dtype=object).flat)
    if not devices or not all(hasattr(device, "device_kind") for device in devices):
        raise TypeError(f"devices={given!r} is not a list of devices, such as jax.devices()[:4].")
    if len(set(devices)) < len(devices):
        raise ValueError("devices= names a device twice. List each once.")
    return devices


def _pins(given: Any) -> dict[str, PartitionSpec]:
    _check_type("pins", given, Mapping, 'a dict such as {"params.*.w": PartitionSpec("x")}')
    for pattern, spec in (given or {}).items():
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"pins[{pattern!r}] is {spec!r}, which is not a PartitionSpec.")
    return dict(given or {})


def _offload(given: object) -> str:
    if given is not None and given not in _OFFLOADS:
        raise ValueError(f"offload={given!r} is not one of {', '.join(map(repr, _OFFLOADS))}.")
    return str(given or _OFFLOADS[0])


def parse_seconds(limit: object) -> float:
    if limit is None:
        return DEFAULT_TIME_LIMIT
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) > 0:
        raise ValueError(f"time_limit={limit!r} is not a positive number of seconds.")
    return float(limit)


def _plans(given: Any) -> tuple[Plan, ...]:
    if isinstance(given, str | os.PathLike):
        return Plan.load_all(given)
    if isinstance(given, list | tuple) and given:
        return tuple(plan for each in given for plan in _plans(each))
    return tuple(filter(None, [_plan("plan", given)]))


def _plan(option: str, plan: Any) -> Plan | None:
    _check_type(option, plan, Plan | str | os.PathLike, "a Plan, or the path of a saved one")
    return plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
