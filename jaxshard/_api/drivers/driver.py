"""The interface of the drivers, and the job that they are given."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn

from jaxshard._plan.plan import Plan
from jaxshard._program.program import Program
from jaxshard._program.specs import AnyMesh

from ..calls import Call, Convention
from ..executables.executable import Executable
from ..options import Options
from ..target import Target
from .debug import Debugger


@dataclass(frozen=True)
class Job:
    """One signature of one function, to be planned."""

    convention: Convention
    call: Call
    options: Options
    mesh: AnyMesh | None
    """The mesh that the user has named, if any."""
    use_local_devices: bool = False
    """Whether this machine's devices stand in for an absent machine of the same size."""


class Driver(abc.ABC):
    """Takes a job from its trace to a plan, and from a plan to something that runs."""

    target: Target

    def __init__(self, job: Job, debugger: Debugger) -> None:
        self._job, self._options, self._debugger = job, job.options, debugger

    @abc.abstractmethod
    def solve(self, budget: int | None, seconds: float) -> Plan:
        """The fastest plan found in `seconds` that fits `budget` bytes per device. `None` is the
        hardware's default."""

    @abc.abstractmethod
    def apply(self, plan: Plan) -> Executable:
        """Binds `plan` to the traced function. Nothing is lowered or compiled yet."""


class TracedDriver(Driver):
    """A driver for one way of tracing the function's ruled calls."""

    @abc.abstractmethod
    def equations(self) -> Sequence[JaxprEqn]: ...

    @abc.abstractmethod
    def program(self) -> Program:
        """The function as it was traced."""
