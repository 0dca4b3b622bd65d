"""Writes a plan as a Python module that gives plain `jax.jit` the same mesh, shardings and options.

The module shards only the arguments and results. Its docstring lists the parts of the plan that are
lost.
"""

import textwrap
from collections.abc import Iterable, Iterator
from string import Template

from jaxshard._errors import PlanError
from jaxshard._units import format_bytes

from .record import PlanRecord
from .stage import PlannedArray

# Names from the user's program are inserted only as escaped literals, so none can become code.
_SOURCE = Template('''\
"""Shardings for plain `jax.jit`, chosen by jaxshard. This module needs only JAX and NumPy.

    step = jit(function, *args, donate_argnums=...)

As for any `jax.jit`, split NNX and Equinox modules into their arrays and the rest. On only some of
the devices, pass `mesh=make_mesh(devices)`.

What is lost without jaxshard:

$losses
"""

import os

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

FUNCTION = $function
HARDWARE = $hardware
AXIS_NAMES = $names
AXIS_SIZES = $sizes
DEVICE_ORDER = $order

# For the JAX that wrote this module. `jit` passes them if the devices are of these platforms.
PLATFORMS = $platform
COMPILER_OPTIONS = {$options}

# In the order of `jax.tree.leaves`.
ARGUMENTS = [
$arguments]
RESULTS = [
$results]


def make_mesh(devices=None):
    """The plan's mesh, with each device where the plan put it."""

    def position(device):
        coords = tuple(getattr(device, "coords", ()))
        return getattr(device, "slice_index", 0), coords, device.process_index, device.id

    ordered = sorted(jax.devices() if devices is None else devices, key=position)
    if len(ordered) != len(DEVICE_ORDER):
        raise ValueError(f"The plan is for {len(DEVICE_ORDER)} devices, not {len(ordered)}.")
    return Mesh(np.array([ordered[i] for i in DEVICE_ORDER]).reshape(AXIS_SIZES), AXIS_NAMES)


def shardings(table, tree, mesh):
    """`ARGUMENTS` or `RESULTS`, as `NamedSharding`s in the structure of `tree`."""
    structure = jax.tree.structure(tree)
    if structure.num_leaves != len(table):
        raise ValueError(f"The plan has {len(table)} arrays here, not {structure.num_leaves}.")
    return structure.unflatten(NamedSharding(mesh, spec) for _, spec in table)


def jit(function, *args, mesh=None, static_argnums=(), **options):
    """`jax.jit` with the plan's shardings. `args` may be arrays or `ShapeDtypeStruct`s."""
    mesh = mesh or make_mesh()
    static = [number % len(args) for number in np.ravel(static_argnums).tolist()]
    arrays = tuple(arg for number, arg in enumerate(args) if number not in static)
    result = jax.jit(function, static_argnums=static).eval_shape(*args)
    if mesh.devices.flat[0].platform in PLATFORMS:
        flags = os.environ.get("XLA_FLAGS", "") + os.environ.get("LIBTPU_INIT_ARGS", "")
        unset = {name: value for name, value in COMPILER_OPTIONS.items() if name not in flags}
        options["compiler_options"] = unset | (options.get("compiler_options") or {})
    return jax.jit(
        function,
        in_shardings=shardings(ARGUMENTS, arrays, mesh),
        out_shardings=shardings(RESULTS, result, mesh),
        static_argnums=static,
        **options,
    )
''')


def as_python(plan: PlanRecord) -> str:
    if plan.pipeline is not None:
        raise PlanError(
            f"{plan.function} is a pipeline, and jax.jit runs on one mesh. Export a plan that was "
            "made without stages=."
        )
    (stage,) = plan.stages
    platform, options = plan.hardware.platform, plan.compiler_options.items()
    bullets = textwrap.TextWrapper(96, initial_indent="- ", subsequent_indent="  ")
    return _SOURCE.substitute(
        losses="\n".join(map(bullets.fill, _losses(plan))),
        function=ascii(plan.function),
        hardware=ascii(plan.hardware.name),
        names=ascii(stage._mesh.names),
        sizes=stage._mesh.sizes,
        order="\n    ".join(textwrap.wrap(str(list(stage._mesh.order)), 84)),
        platform=ascii(("gpu", "cuda", "rocm") if platform == "gpu" else (platform,)),
        options="".join(f"\n    {name!a}: {value!a}," for name, value in options)
        + "\n" * bool(options),
        arguments=_rows(stage.arguments),
        results=_rows(stage.results),
    )


def _rows(arrays: Iterable[PlannedArray]) -> str:
    specs = ((array.path, () if array.is_padded else array.spec) for array in arrays)
    return "".join(f"    ({path!a}, P({', '.join(map(ascii, spec))})),\n" for path, spec in specs)


def _losses(plan: PlanRecord) -> Iterator[str]:
    """Yields a description of each part of the plan that plain `jax.jit` cannot carry out."""
    annotations = plan.stages[0]._annotations
    assert annotations is not None
    yield (
        f"The {len(annotations.constraints):,} constraints inside the function. XLA infers those "
        "shardings from the arguments and results, and may choose others. The results are the "
        "same, but the plan's time and memory no longer hold. jaxshard.score shows the difference."
    )
    if count := len(annotations.local_ops):
        yield f"{count} ops, such as FFTs, that ran shard by shard. XLA will gather their operands."
    if annotations.memory_orders:
        yield "The order in memory of some arrays, such as a cache. XLA may copy them."
    if count := sum(layer.recompute != "none" for layer in plan.layers):
        yield f"The recomputation of {count} layers. Wrap them in jax.checkpoint."
    on_host = {array.path for array in plan.stages[0].arguments if array.is_on_host}
    if on_host:
        yield f"The keeping of {len(on_host)} arguments on the host. The program may not fit."
    activations = [each for each in plan.offloaded if each.name not in on_host]
    for residuals, what in (plan.recomputed, "recomputation"), (activations, "offloading"):
        if saved := sum(each.bytes_saved for each in residuals):
            yield (
                f"The {what} of values that take {format_bytes(saved)} on each device. The program "
                "may not fit. Give jax.checkpoint a policy for those that the plan lists."
            )
    if plan.idle_devices:
        yield f"The choice of {plan.idle_devices} devices to leave idle. Give make_mesh the others."
    if count := sum(array.is_padded for array in plan.stages[0].arguments):
        yield f"The uneven split of {count} arguments, which are replicated. They may not fit."
    if plan.logit_chunks > 1:
        yield "The computing of the largest temporary in chunks. The program may not fit."
    if plan.microbatches > 1:
        yield "The splitting of the batch into microbatches. The program may not fit."
    if plan._rewrites.partial_sums > 1:
        yield "The summing of accumulated gradients across devices once, after their loop."
    if plan._rewrites.unrolls_layers:
        yield "The unrolling of the scan over layers. Keep the layers in a list."
    if plan._rewrites.sorted_parts > 1:
        yield "The sorting of each device's tokens alone. Put the layer of experts in a shard_map."
    if plan._rewrites.stacks_chains:
        yield "The stacking of alike chains of matmuls. Stack their inputs, and use jax.vmap."
    if plan._ignores_remat or plan._rewrites.drops_checkpoints:
        yield "The dropping of the function's own jax.checkpoint calls."
