"""Automatic sharding for JAX: replace `@jax.jit` with `@jaxshard.autoshard`.

    >>> import jax.numpy as jnp
    >>> import jaxshard
    >>> @jaxshard.autoshard
    ... def layer(w, x):
    ...     return jnp.tanh(x @ w)
    >>> w, x = jnp.ones((16, 16)), jnp.ones((64, 16))
    >>> layer(w, x).shape  # plans, compiles and runs
    (64, 16)
    >>> print(layer.plan(w, x))
    Plan for layer on ...

It chooses the mesh and the shardings that a cost model finds fastest within a memory budget.

The source is in eleven parts. Blank lines divide them into levels, and a part imports only from
the levels above its own:

    _jaxpr       reads and rewrites any jaxpr; it knows nothing of shardings

    _program     a JAX function as a graph of ops, and the shardings written back into it
    _machine     chips, the links between them, and meshes
    _solver      picks one strategy for each node of a graph, at least cost; it knows nothing of JAX

    _sharding    shards one program: the strategies of its ops, their costs, and the choice of mesh

    _rewrites    changes to a program that save memory or time, such as recomputation

    _pipeline    cuts a step into stages, schedules its microbatches, and runs them

    _search      the one loop that tries rewrites and pipelines, and keeps the best

    _plan        the answer as data: `Plan`, its file format, its views and its reports

    _api         `autoshard` and the other entry points, which drive all of the above
    checkpoint   loads and saves weights, remapping their names and shapes on the way

To follow a call from start to end, begin at `_api/__init__.py`.
"""

from . import checkpoint
from ._api.autoshard import ShardedFunction, autoshard
from ._api.executables.arguments import global_batch
from ._api.score import score
from ._api.together import plan_together
from ._errors import MemoryBudgetError, PlanError, ShardingWarning
from ._machine.hardware import Hardware
from ._pipeline.layers.microbatches import microbatched, stage_boundary, value_and_grad
from ._pipeline.placement import Placement
from ._pipeline.run.arrays import StagedArray, StagedSharding, join_stages
from ._pipeline.tasks import Bubble
from ._plan.document import Report
from ._plan.hlo import CompiledBuffer, CompiledCollective
from ._plan.job_plan import JobPlan
from ._plan.plan import Plan
from ._plan.record import Alternative, Chunk, Layer, Pipeline, ScheduledTask
from ._plan.reports.diff import PlanDiff
from ._plan.reports.score import Contender, Score
from ._plan.reports.tuning import Candidate, Tuning
from ._plan.reports.verify import Difference, ResultDifference, Verification
from ._plan.reports.what_if import Explanation, Sweep, Trial
from ._plan.residuals import Residual
from ._plan.stage import PlannedArray, Stage
from ._plan.trainer_settings import Degree
from ._program.attention.attention import dot_product_attention
from ._program.padded_arrays import PaddedArray, PaddedSharding
from ._program.sharding_rules.sharding_rule import sharding_rule
from ._sharding.spans import Collective, Computation
from ._version import __version__ as __version__

__all__ = [
    "Alternative",
    "Bubble",
    "Candidate",
    "Chunk",
    "Collective",
    "CompiledBuffer",
    "CompiledCollective",
    "Computation",
    "Contender",
    "Degree",
    "Difference",
    "Explanation",
    "Hardware",
    "JobPlan",
    "Layer",
    "MemoryBudgetError",
    "PaddedArray",
    "PaddedSharding",
    "Pipeline",
    "Placement",
    "Plan",
    "PlanDiff",
    "PlanError",
    "PlannedArray",
    "Report",
    "Residual",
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
    "Tuning",
    "Verification",
    "autoshard",
    "checkpoint",
    "dot_product_attention",
    "global_batch",
    "join_stages",
    "microbatched",
    "plan_together",
    "score",
    "sharding_rule",
    "stage_boundary",
    "value_and_grad",
]
