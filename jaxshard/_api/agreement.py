"""Has several processes come to the same answer, or raise the same error.

JAX's only public channel between processes is a collective, and one that is kept waiting times out:
after 30 seconds on a CPU, and 10 minutes on a GPU. So while the work goes on, a thread in every
process joins a tiny collective each second, until all say that they have finished.
"""

import builtins
import enum
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxshard._errors import MemoryBudgetError, PlanError, ShardingWarning
from jaxshard._machine.topology import Device
from jaxshard._plan import storage
from jaxshard._plan.plan import Plan

_HEARTBEAT_SECONDS = 1.0
_HALF = 2**31
"""JAX has no 64-bit integers by default, so processes send a number as two digits in this base."""


class _Topic(enum.IntEnum):
    """What a process has come to agree on. If processes differ in it, they are out of step."""

    PLAN = 0
    NUMBER = 1


class _Message(NamedTuple):
    number: int = 0
    text: str = ""
    has_failed: bool = False


def agree_on_plan(make_plan: Callable[[], Plan], devices: Sequence[Device] | None) -> Plan:
    """Calls `make_plan` in the first process, and sends the plan to the other processes.

    If each process made its own plan, a time limit could end their searches at different plans.
    """
    if not (processes := _processes(devices)):
        return make_plan()
    text = agree_on_text(lambda: storage.dumps(make_plan()), devices)
    return storage.loads(Plan, text, f"The plan from process {processes[0]}")


def agree_on_text(write: Callable[[], str], devices: Sequence[Device] | None) -> str:
    """Calls `write` in the first process that holds `devices`, and returns its text in them all."""
    processes = _processes(devices)
    if devices is None or not processes:
        return write()

    def work() -> _Message:
        return _Message(text=write() if jax.process_index() == processes[0] else "")

    return _meet(_Topic.PLAN, work, devices).text


def agree_on_largest(measure: Callable[[], int], devices: Sequence[Device] | None) -> int:
    """Calls `measure` in every process that holds `devices`, and returns the largest result."""
    if devices is None or len(_processes(devices)) < 2:
        return measure()
    return _meet(_Topic.NUMBER, lambda: _Message(measure()), devices).number


def finish_together(work: Callable[[], object], devices: Sequence[Device] | None) -> None:
    """Calls `work` in every process, and waits with no timeout until all of them have finished."""

    def nothing_to_measure() -> int:
        work()
        return 0

    agree_on_largest(nothing_to_measure, devices)


def raise_together(error: BaseException, devices: Sequence[Device] | None) -> NoReturn:
    """Raises `error` in this process. The other processes raise it too, at their next call of
    `agree_on_largest`."""

    def fail() -> NoReturn:
        raise error

    agree_on_largest(fail, devices)
    raise error


def _processes(devices: Sequence[Device] | None) -> list[int]:
    """The indices of the processes that hold `devices`, and so must agree.

    The list is empty if there is only one process, if this process is not among them, or if the
    devices are compile-only, so that their processes do not exist.
    """
    processes = sorted({device.process_index for device in devices or ()})
    are_real = len(processes) > 1 and set(devices or ()) <= set(jax.devices())
    return processes if are_real and jax.process_index() in processes else []


def _meet(topic: _Topic, work: Callable[[], _Message], devices: Sequence[Device]) -> _Message:
    """Runs `work` in every process, and returns the same `_Message` in all of them. That message
    has the largest of their numbers, and the first of their texts that is not empty.

    If `work` raises an error in one process, every process raises it.
    """
    own, agreed = Future[_Message](), Future[_Message]()
    failure = None

    def take_part() -> None:
        try:
            agreed.set_result(_exchange(topic, own, devices))
        except BaseException as error:
            agreed.set_exception(error)

    # The thread also gives the collective's program the same traceback in every process. Programs
    # that differ in their tracebacks would not meet.
    threading.Thread(target=take_part, name="jaxshard-heartbeat", daemon=True).start()
    try:
        own.set_result(work())
    except BaseException as error:  # Ctrl-C too: the others must not wait for ever.
        failure = error
        own.set_result(_Message(text=_described(error), has_failed=True))
    while not wait([agreed], timeout=0.2).done:  # Python sees Ctrl-C only between waits.
        pass
    if failure is not None:
        raise failure
    if (agreed_message := agreed.result()).has_failed:
        raise _rebuilt(agreed_message.text)
    return agreed_message


def _exchange(topic: _Topic, own: Future[_Message], devices: Sequence[Device]) -> _Message:
    """Polls the processes until all have finished their work, and combines their messages into one.

    `own` is this process's message. The result has the largest of the numbers. Its text comes from
    the first process that failed. If none failed, it comes from the first process that has any
    text.
    """
    processes = _processes(devices)
    mesh, row = Mesh(np.array(devices), ("device",)), processes.index(jax.process_index())
    # A row for each process: topic, failed, text length, and the number's two digits. The row
    # is negative until that process has finished.
    blank = np.full((len(processes), 5), -_HALF, np.int32)
    table = blank
    while table[:, 0].min() < 0:
        table, content = blank.copy(), b""
        if wait([own], timeout=_HEARTBEAT_SECONDS).done:
            number, text, has_failed = own.result()
            table[row] = topic, has_failed, len(content := text.encode()), *divmod(number, _HALF)
        table = _maximum(table, mesh)
    topics, failures, lengths, highs, lows = table.T.tolist()
    if len(set(topics)) > 1:
        raise PlanError(
            "The processes are out of step: some are planning a function, while others are "
            "checking one that is planned. Make the first call of each function, and each call of "
            "its plan, verify and tune methods, in every process and in the same order."
        )
    speaker = max(range(len(processes)), key=lambda i: (failures[i], lengths[i] > 0))
    if length := lengths[speaker]:
        letters = np.frombuffer(content if row == speaker else bytes(length), np.uint8)
        content = _maximum(letters, mesh).tobytes()
    number = max(high * _HALF + low for high, low in zip(highs, lows))
    return _Message(number, content.decode(), any(failures))


def _maximum(local: np.ndarray, mesh: Mesh) -> np.ndarray:
    """The elementwise maximum of `local` over the processes.

    Unlike `multihost_utils`, this involves only the processes that hold `mesh`.
    """
    split, whole = (NamedSharding(mesh, PartitionSpec(*spec)) for spec in (["device"], []))
    rows = jax.make_array_from_callback((mesh.size, *local.shape), split, lambda _: local[None])
    return np.asarray(jax.jit(_largest_row, out_shardings=whole)(rows).addressable_data(0))


def _largest_row(rows: jax.Array) -> jax.Array:
    return jnp.max(rows, axis=0)


def _described(error: BaseException) -> str:
    kinds = [kind.__name__ for kind in type(error).__mro__]
    minimum = getattr(error, "minimum_bytes", None)
    return json.dumps([kinds, str(error), minimum, jax.process_index()])


def _rebuilt(description: str) -> BaseException:
    """Rebuilds another process's error from its JSON `description`. The error gets the nearest base
    class that is known here, so that the same `except` catches it in every process."""
    kinds, message, minimum, process = json.loads(description)
    if minimum is not None:
        return MemoryBudgetError(message, minimum)
    known: dict[str, Any] = {own.__name__: own for own in (PlanError, ShardingWarning)}
    known |= {name: getattr(builtins, name) for name in _PLAIN_ERRORS}
    kind = next((known[name] for name in kinds if name in known), RuntimeError)
    return kind(f"Planning failed in process {process}, with a {kinds[0]}: {message}")


_PLAIN_ERRORS = "ValueError", "TypeError", "OSError", "MemoryError", "KeyboardInterrupt"
