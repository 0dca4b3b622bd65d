"""Automatic sharding for JAX: replace `@jax.jit` with `@jaxshard.autoshard`."""

from . import checkpoint
from ._compiled.collectives import CompiledCollective
from ._compiled.memory import CompiledBuffer
from ._errors import MemoryBudgetError, PlanError, ShardingWarning
from ._executor.staged import StagedArray, StagedSharding
from ._executor.transfers import join_stages
from ._layers.microbatches import microbatched, stage_boundary, value_and_grad
from ._lowering.kernels import sharding_rule
from ._machine.hardware import Hardware
from ._plan.pipeline import Alternative, Chunk, Layer, Pipeline, ScheduledTask
from ._plan.plan import Plan
from ._plan.records import Collective, PlannedArray, Stage
from ._reports.diff import PlanDiff
from ._reports.differences import Difference
from ._reports.results import ResultDifference
from ._reports.scorecard import Contender, Score
from ._reports.sweep import Sweep
from ._reports.trials import Trial
from ._reports.verify import Verification
from ._reports.why import Explanation
from ._runtime.function import ShardedFunction, autoshard
from ._runtime.hosts import global_batch
from ._runtime.score import score
from ._schedule.placement import Placement
from ._schedule.simulate import Bubble
from ._views.report import Report

__version__ = "0.1.0"

__all__ = [
    "Alternative",
    "Bubble",
    "Chunk",
    "Collective",
    "CompiledBuffer",
    "CompiledCollective",
    "Contender",
    "Difference",
    "Explanation",
    "Hardware",
    "Layer",
    "MemoryBudgetError",
    "Pipeline",
    "Placement",
    "Plan",
    "PlanDiff",
    "PlanError",
    "PlannedArray",
    "Report",
    "ResultDifference",
    "ScheduledTask",
    "Score",
    "ShardedFunction",
    "ShardingWarning",
    "Stage",
    "StagedArray",
    "StagedSharding",
    "Sweep",
    "Trial",
    "Verification",
    "autoshard",
    "checkpoint",
    "global_batch",
    "join_stages",
    "microbatched",
    "score",
    "sharding_rule",
    "stage_boundary",
    "value_and_grad",
]
