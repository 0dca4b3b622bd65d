"""Automatic sharding for JAX: replace `@jax.jit` with `@jaxshard.autoshard`."""

from ._errors import MemoryBudgetError, PlanError, ShardingWarning
from ._lowering.kernels import sharding_rule
from ._machine.hardware import Hardware
from ._plan.plan import Plan
from ._plan.records import Collective, PlannedArray, Stage
from ._runtime.function import ShardedFunction, autoshard
from ._runtime.hosts import global_batch
from ._runtime.verify import Verification
from ._schedule.placement import Placement

__version__ = "0.1.0"

__all__ = [
    "Collective",
    "Hardware",
    "MemoryBudgetError",
    "Placement",
    "Plan",
    "PlanError",
    "PlannedArray",
    "ShardedFunction",
    "ShardingWarning",
    "Stage",
    "Verification",
    "autoshard",
    "global_batch",
    "sharding_rule",
]
