"""Running on several processes."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._errors import MemoryBudgetError
from .._machine.detect import Device
from .._plan import storage
from .._plan.plan import Plan

BATCH_AXES = "process", "local"


def global_batch(local: Any, devices: Sequence[Device] | None = None) -> Any:
    """Joins each process's own rows into global arrays, in the order of the processes.

    Every process calls this with a pytree of the same structure and shapes.

    Args:
        local: A pytree of host arrays, whose leading axis holds this process's rows.
        devices: The devices of the function that will take the batch. Default: all.
    """
    ordered = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
    processes = len({device.process_index for device in ordered})
    mesh = Mesh(np.array(ordered).reshape(processes, -1), BATCH_AXES)

    def join(path: Any, rows: Any) -> jax.Array:
        rows = np.asarray(rows)
        if rows.ndim == 0:
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} is a scalar, and has no rows to join. "
                "Pass what all processes share to the function directly."
            )
        axes = mesh.axis_names if len(rows) % mesh.shape["local"] == 0 else "process"
        shape = (len(rows) * processes, *rows.shape[1:])
        return jax.make_array_from_process_local_data(
            NamedSharding(mesh, PartitionSpec(axes)), rows, shape
        )

    return jax.tree.map_with_path(join, local)


def agree_on_plan(make_plan: Callable[[], Plan], devices: Sequence[Device] | None) -> Plan:
    """One process plans and tells the others, since a time limit could end their searches apart."""
    processes = sorted({device.process_index for device in devices or ()})
    # Compile-only devices belong to processes that do not exist.
    if devices is None or len(processes) == 1 or not set(devices) <= set(jax.devices()):
        return make_plan()
    report: dict[str, Any] = {}
    is_planner, failure = jax.process_index() == processes[0], None
    if is_planner:
        try:
            report = {"plan": storage.dumps(make_plan())}
        except Exception as error:  # The others must not wait for ever.
            failure, minimum = error, getattr(error, "minimum_bytes", None)
            report = {"error": str(error), "minimum_bytes": minimum}
    # All must send from this one line: programs that differ in their tracebacks do not meet.
    report = json.loads(_broadcast(json.dumps(report).encode(), devices, is_planner))
    if "plan" in report:
        return storage.loads(report["plan"], f"The plan from process {processes[0]}")
    if failure is not None:
        raise failure
    if report["minimum_bytes"] is not None:
        raise MemoryBudgetError(report["error"], report["minimum_bytes"])
    raise RuntimeError(f"Planning failed in process {processes[0]}: {report['error']}")


def _broadcast(content: bytes, devices: Sequence[Device], is_sender: bool) -> bytes:
    """Unlike `multihost_utils`, this involves only the processes that hold `devices`."""
    mesh = Mesh(np.array(devices), ("device",))

    def share(row: np.ndarray) -> np.ndarray:
        mine = row[None] * is_sender
        rows = jax.make_array_from_callback(
            (mesh.size, len(row)), NamedSharding(mesh, PartitionSpec("device")), lambda _: mine
        )
        whole = NamedSharding(mesh, PartitionSpec())
        with jax.set_mesh(mesh):
            shared = jax.jit(lambda x: jnp.max(x, axis=0), out_shardings=whole)(rows)
        return np.asarray(shared.addressable_data(0))

    (length,) = share(np.array([len(content)], dtype=np.int32))
    return share(np.frombuffer(content.ljust(length), dtype=np.uint8)).tobytes()
