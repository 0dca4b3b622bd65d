"""Gets a call's arguments onto the devices: joins the processes' batches, and moves any array that
is not in the sharding that the plan wants."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxshard._errors import warn
from jaxshard._jaxpr.compat import is_invalid_value
from jaxshard._machine.topology import Device
from jaxshard._pipeline.run.arrays import OwnArray, place_all
from jaxshard._program.graph import Spec
from jaxshard._program.padded_arrays import PaddedArray, PaddedSharding, resized
from jaxshard._program.program import Program, public_shardings, shardings
from jaxshard._program.specs import AnyMesh, auto_twin
from jaxshard._units import format_bytes

BATCH_AXES = "process", "local"


def global_batch(local: Any, devices: Sequence[Device] | None = None) -> Any:
    """Joins each process's own rows into global arrays, in the order of the processes.

    Every process calls this with a pytree of the same structure and shapes.

    Args:
        local: A pytree of host arrays, whose leading axis holds this process's rows.
        devices: The devices of the function that will take the batch. Default: all.

    Examples:
        In one process the rows are the whole batch. In four, the shape would be `(64, 128)`.

        >>> import numpy as np
        >>> import jaxshard
        >>> batch = jaxshard.global_batch({"tokens": np.zeros((16, 128), np.int32)})
        >>> batch["tokens"].shape
        (16, 128)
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


_LARGE_BYTES = 2**20
_MOVES_BEFORE_WARNING = 3


class Runner:
    """Calls one compiled program on flat arguments."""

    def __init__(
        self,
        compiled: jax.stages.Compiled,
        program: Program,
        mesh: AnyMesh,
        in_specs: Sequence[Spec],
        out_specs: Sequence[Spec],
        watcher: "MoveWatcher",
    ) -> None:
        self._compiled, self._program = compiled, program
        inner_mesh = mesh if program.is_explicit else auto_twin(mesh)
        self._shardings = public_shardings(inner_mesh, program.arguments, in_specs)
        self._out_shardings = public_shardings(inner_mesh, program.results, out_specs)
        self._labels = None
        if inner_mesh is not mesh:
            self._labels = program.out_tree.unflatten(shardings(mesh, program.results, out_specs))
        self._watcher = watcher

    def for_arguments(self, leaves: list[Any]) -> Callable[[list[Any]], Any]:
        """Returns a function that runs the program on flat arguments like `leaves`. If `leaves`
        already have the plan's shardings, that function saves time by not checking shardings
        itself."""
        if any(isinstance(each, PaddedSharding) for each in self._shardings + self._out_shardings):
            return self._run_padded
        is_placed = all(getattr(x, "sharding", None) == s for x, s in zip(leaves, self._shardings))
        return self._run_if_placed if is_placed else self._place_and_run

    def _run_if_placed(self, leaves: list[Any]) -> Any:
        """Runs without checking shardings, and moves the arguments only if JAX refuses them.

        JAX checks shardings faster than Python can, and before it runs or donates anything.
        """
        try:
            return self._run(leaves)
        except ValueError:
            if not any(map(_is_misplaced, leaves, self._shardings)):
                raise
        except TypeError:
            if not any(isinstance(leaf, OwnArray) for leaf in leaves):
                raise
        return self._place_and_run(leaves)

    def _run(self, leaves: list[Any]) -> Any:
        args, kwargs = self._program.in_tree.unflatten(leaves)
        try:
            result = self._compiled(*args, **kwargs)
        except Exception as error:
            if not is_invalid_value(error):
                raise
            # Under `jax.debug_nans`: run op by op, as `jit` does, to raise at the one at fault.
            true = (resized(x, own.shape) for x, own in zip(leaves, self._program.arguments))
            jax.core.eval_jaxpr(self._program.jaxpr.jaxpr, self._program.jaxpr.consts, *true)
            raise FloatingPointError(f"{self._program.name} made an invalid value.") from error
        # Relabelling from Auto axes to the user's Explicit ones moves no data.
        return result if self._labels is None else jax.device_put(result, self._labels)

    def _place_and_run(self, leaves: list[Any]) -> Any:
        return self._run(self._watcher.placed(leaves, self._shardings))

    def _run_padded(self, leaves: list[Any]) -> Any:
        """Runs a program that takes or returns a `PaddedArray`, as the padded `jax.Array` in it."""
        placed = self._watcher.placed(leaves, self._shardings)
        result = self._run([x.padded if isinstance(x, PaddedArray) else x for x in placed])
        tree = self._program.out_tree
        return tree.unflatten(
            PaddedArray(array, leaf.shape) if isinstance(sharding, PaddedSharding) else array
            for array, leaf, sharding in zip(
                jax.tree.leaves(result), self._program.results, self._out_shardings
            )
        )


class MoveWatcher:
    """Moves arguments to the plan's shardings, and warns if a large argument is moved on every
    call."""

    def __init__(self, program: Program, state: Container[str] | None = None) -> None:
        """`state` has the paths of the arguments that stay between calls, if those are known."""
        self._program, self._state = program, state
        self._last_moved: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._moves: Counter[str] = Counter()

    def placed(self, leaves: list[Any], targets: Sequence[Any]) -> list[Any]:
        held = [getattr(leaf, "sharding", None) for leaf in leaves]
        misplaced = [i for i, (now, wanted) in enumerate(zip(held, targets)) if now != wanted]
        self._watch({i: leaves[i] for i in misplaced}, targets)
        arrays = place_all([leaves[i] for i in misplaced], [targets[i] for i in misplaced])
        moved = dict(zip(misplaced, arrays))
        return [moved.get(position, leaf) for position, leaf in enumerate(leaves)]

    def _watch(self, misplaced: dict[int, Any], targets: Sequence[Any]) -> None:
        """Counts the moves of arguments that the user could avoid, and warns when they recur.

        Moving a new batch is unavoidable. Two kinds of move are avoidable: moving the same array
        again, and moving an array that another function returned in a different sharding.
        """
        wasted: Counter[str] = Counter()
        for position, array in misplaced.items():
            if not isinstance(array, jax.Array | np.ndarray | OwnArray):
                continue
            path = self._program.arguments[position].path
            if self._state is not None and path not in self._state:
                continue
            sharding, wanted = getattr(array, "sharding", None), targets[position]
            if _are_equivalent(sharding, wanted, array.ndim):
                continue
            # What `global_batch` makes is sharded, but is still a new batch.
            is_kept_elsewhere = isinstance(array, OwnArray) or (
                isinstance(sharding, NamedSharding) and sharding.mesh.axis_names != BATCH_AXES
            )
            if is_kept_elsewhere or self._last_moved.get(position) is array:
                wasted[path.partition(".")[0]] += array.nbytes
            self._last_moved[position] = array
        for name, size in wasted.items():
            self._moves[name] += size >= _LARGE_BYTES
            if size >= _LARGE_BYTES and self._moves[name] == _MOVES_BEFORE_WARNING:
                warn(
                    f"{self._program.name} moves {format_bytes(size)} of its argument {name!r} "
                    "into the plan's shardings on every call. Place it once with "
                    "plan.place(...), or, if another function returns it, pass that function's "
                    "plan as like=."
                )


def _is_misplaced(leaf: Any, wanted: Sharding) -> bool:
    """Whether a program compiled for the sharding `wanted` would refuse `leaf`. An uncommitted
    array is never refused, since JAX moves it automatically."""
    is_committed = isinstance(leaf, jax.Array) and leaf.committed
    return is_committed and not leaf.sharding.is_equivalent_to(wanted, leaf.ndim)


def _are_equivalent(first: Any, second: Any, rank: int) -> bool:
    are_whole = isinstance(first, Sharding) and isinstance(second, Sharding)
    return are_whole and first.is_equivalent_to(second, rank)
