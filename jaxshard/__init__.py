"""Automatic sharding for JAX: replace `@jax.jit` with `@jaxshard.autoshard`."""

from ._errors import MemoryBudgetError, PlanError, ShardingWarning
from ._executor.staged import StagedArray, StagedSharding
from ._executor.transfers import join_stages
from ._layers.microbatches import microbatched, stage_boundary, value_and_grad
from ._lowering.kernels import sharding_rule
from ._machine.hardware import Hardware
from ._plan.pipeline import Alternative, Chunk, Layer, Pipeline, ScheduledTask
from ._plan.plan import Plan
from ._plan.records import Collective, PlannedArray, Stage
from ._runtime.function import ShardedFunction, autoshard
from ._runtime.hosts import global_batch
from ._runtime.verify import Verification
from ._schedule.placement import Placement
from ._schedule.simulate import Bubble

__version__ = "0.1.0"

__all__ = [
    "Alternative",
    "Bubble",
    "Chunk",
    "Collective",
    "Hardware",
    "Layer",
    "MemoryBudgetError",
    "Pipeline",
    "Placement",
    "Plan",
    "PlanError",
    "PlannedArray",
    "ScheduledTask",
    "ShardedFunction",
    "ShardingWarning",
    "Stage",
    "StagedArray",
    "StagedSharding",
    "Verification",
    "autoshard",
    "global_batch",
    "join_stages",
    "microbatched",
    "sharding_rule",
    "stage_boundary",
    "value_and_grad",
]
