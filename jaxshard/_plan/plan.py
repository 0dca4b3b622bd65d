"""The public `Plan`: a `PlanRecord` that can show, compare, save and export itself."""

import os
from dataclasses import dataclass
from typing import Any

from jax.sharding import AbstractMesh

from jaxshard._errors import PlanError

from . import storage
from .document import Document, Report, Tables
from .export import as_python
from .record import PlanRecord
from .reports.diff import PlanDiff
from .reports.overview import plan_document, plan_tables
from .trainer_settings import Degree, degrees_of, logical_rules_of


@dataclass(frozen=True, repr=False)
class Plan(PlanRecord, Report):
    """How a function is sharded, and what that is expected to cost.

    Attributes:
        function: The function's name.
        stages: A `Stage` for each pipeline stage. A plan with no pipeline has one.
        hardware: The machine whose costs were modelled.
        memory_budget: The bytes per device that the plan had to fit in.
        gap: The solver's optimality gap: no other shardings, on any mesh that was searched, would
            save more than this share of `step_seconds`. The gap does not cover other choices, such
            as what to recompute or how many stages to use. It is 1 if a kernel's cost is a guess.
        timed_out: Whether the time limit ended the search. If not, planning again gives this plan.
        layers: The input layer, the hidden ones and the output layer. Empty unless `stages`,
            `placement` or `recompute` was given.
        pipeline: The pipeline's schedule and timings, or `None` if there is one stage.
        alternatives: The stage counts and schedules that `stages="auto"` tried, the fastest first.
        recomputed: The values that the backward pass computes again, largest first. Values from
            one kind of op on one source line share a `Residual`. Whole recomputed layers are in
            `layers` instead.
        offloaded: The values and arguments that the plan keeps in host memory, in the same form.
        idle_devices: How many of the given devices the plan leaves unused, because the step is
            faster without them. `hardware` and `mesh` have only the others.

    Examples:
        Planning needs only shapes, and the machine need not be present:

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxshard
        >>> @jaxshard.autoshard(hardware="tpu-v5e:2x4")
        ... def layer(w, x):
        ...     return jnp.tanh(x @ w)
        >>> w = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
        >>> x = jax.ShapeDtypeStruct((65536, 512), jnp.bfloat16)
        >>> plan = layer.plan(w, x)
        >>> plan.mesh.size
        8
        >>> print(plan)
        Plan for layer on tpu-v5e:2x4 ...

        Save it, to run it later with `autoshard(plan="layer.json")` and no search:

        >>> plan.save("layer.json")
        >>> jaxshard.Plan.load("layer.json") == plan
        True
    """

    def place(self, *args: Any) -> tuple[Any, ...]:
        """Moves `args` to the plan's shardings, and returns them. `args` are the function's leading
        positional arguments.

        Do this once for the weights, so that no call has to move them. Flax NNX objects are updated
        in place.
        """
        if isinstance(self.stages[0].mesh, AbstractMesh) and self._binding is not None:
            raise PlanError(f"The plan is for {self.hardware.name}, which is not present.")
        if len(args) > len(self.in_shardings):
            raise TypeError(f"The plan has {len(self.in_shardings)} arguments, not {len(args)}.")
        return self._bound().place(args, self.in_shardings[: len(args)])

    def diff(self, other: "Plan") -> PlanDiff:
        """What changes from this plan to `other`."""
        if not isinstance(other, Plan):
            raise TypeError(f"{other!r} is not a Plan. Read a saved one with Plan.load.")
        return PlanDiff(self, other)

    @property
    def degrees(self) -> dict[str, Degree]:
        """The `Degree` of each kind of parallelism that the plan uses. The kinds are "data",
        "fsdp", "tensor", "sequence", "expert" and "pipeline". Devices that repeat work count as
        "replicated", and those that split a function with no weights as "other"."""
        return degrees_of(self)

    def logical_rules(self, *names: Any) -> list[tuple[str, Any]]:
        """Returns Flax's logical axis rules for this plan, which refer to `mesh`.

        `names` has a pytree for each of the function's leading arguments, or `None` to skip one.
        Its leaves name each array's dimensions, as `flax.linen.get_partition_spec` does. A warning
        lists any arrays that the rules shard otherwise than the plan.
        """
        return logical_rules_of(self, names)

    def to_python(self) -> str:
        """Returns Python source that gives plain `jax.jit` this plan's mesh and shardings.

        The docstring in that source lists the parts of the plan that are lost without jaxshard.
        """
        return as_python(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan to `path` as JSON. If writing fails, an earlier file is left intact."""
        storage.save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads a saved plan. To use it, pass it to `autoshard` as `plan=` or `like=`."""
        return storage.load(cls, path)

    @classmethod
    def load_all(cls, path: str | os.PathLike[str]) -> tuple["Plan", ...]:
        """Reads every plan in a file. `ShardedFunction.save_plans` writes files that hold
        several."""
        return storage.load_all(cls, path)

    def __repr__(self) -> str:
        return f"<Plan of {self.function} on {self._mesh_text} ({self.hardware.name})>"

    def _document(self) -> Document:
        return plan_document(self)

    def _tables(self) -> Tables:
        return plan_tables(self)
