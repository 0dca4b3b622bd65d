"""`Placement`: the user's own choice of which device holds each layer of a pipeline."""

import itertools
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxshard._errors import MemoryBudgetError
from jaxshard._units import format_bytes, parse_bytes


@dataclass(frozen=True)
class Placement:
    """The device of the input layer, of each hidden layer and of the output layer.

    A device may be any hashable value. For `autoshard`, each must be a JAX device, a group of JAX
    devices (a list, tuple or mesh), or a stage number from 0.

    >>> from jaxshard import Placement
    >>> Placement.from_stages([(0, 1), (1, 3)])
    Placement(input=0, hidden=(0, 1, 1, 1), output=1)
    >>> Placement.even(["a", "b"], layers=5).stages
    (('a', range(0, 3)), ('b', range(3, 5)))
    >>> Placement.by_memory({"small": "2GiB", "large": "6GiB"}, [2**30] * 4).hidden
    ('small', 'large', 'large', 'large')
    """

    input: Any
    hidden: tuple[Any, ...]
    output: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "input", _hashable(self.input))
        object.__setattr__(self, "hidden", tuple(map(_hashable, self.hidden)))
        object.__setattr__(self, "output", _hashable(self.output))

    @classmethod
    def from_stages(cls, stages: Iterable[tuple[Any, int]]) -> "Placement":
        """Places layers in order. Each of `stages` is a pair: (device, number of hidden layers).

        The input layer goes on the first device, and the output layer on the last. So a first or
        last device with no hidden layers holds only the input or output layer.
        """
        pairs = [(device, _count(count)) for device, count in stages]
        if not pairs:
            raise ValueError("A placement needs at least one stage: (device, hidden layers).")
        hidden = tuple(device for device, count in pairs for _ in range(count))
        return cls(pairs[0][0], hidden, pairs[-1][0])

    @classmethod
    def even(cls, devices: Iterable[Any], layers: int) -> "Placement":
        """Spreads `layers` hidden layers evenly over `devices`, in order.

        The first devices take any extra layers. If devices outnumber layers, the last go unused.
        """
        used = list(devices)[: max(_count(layers), 1)]
        if not used:
            raise ValueError("A placement needs at least one device.")
        share, remainder = divmod(layers, len(used))
        return cls.from_stages((device, share + (i < remainder)) for i, device in enumerate(used))

    @classmethod
    def by_memory(
        cls,
        capacities: Mapping[Any, float | str] | Iterable[tuple[Any, float | str]],
        hidden_bytes: Sequence[float],
        *,
        input_bytes: float = 0,
        output_bytes: float = 0,
        tied_output: bool = False,
    ) -> "Placement":
        """Places layers in order, so that the fullest device uses the least share of its memory.

        The last devices may stay unused.

        Args:
            capacities: Each device with its memory: bytes, or text such as "24GiB".
            hidden_bytes: The size of each hidden layer.
            input_bytes: The size of the input layer.
            output_bytes: The size of the output layer.
            tied_output: Whether to put the output layer on the input layer's device.

        Raises:
            MemoryBudgetError: If no split fits.
        """
        pairs = list(capacities.items() if isinstance(capacities, Mapping) else capacities)
        devices = [_hashable(device) for device, _ in pairs]
        if not devices or len(set(devices)) < len(devices):
            raise ValueError("A placement by memory needs at least one device, and each only once.")
        memories = [parse_bytes(capacity, "capacity") for _, capacity in pairs]
        sizes = [input_bytes, *hidden_bytes, output_bytes]
        if not all(isinstance(x, numbers.Real) and 0 <= float(x) < math.inf for x in sizes):
            raise ValueError("The size of each layer must be a number of bytes, 0 or more.")
        if tied_output:
            sizes = [input_bytes + output_bytes, *hidden_bytes]
        share, counts = _least_full_split(sizes, memories)
        if share > 1:
            minimum = math.ceil(_least_full_split(sizes, [1] * len(devices))[0])
            raise MemoryBudgetError(
                f"{format_bytes(sum(sizes))} of layers do not fit, in order, on {len(devices)} "
                f"devices: the best split fills one to {share:.0%}. {format_bytes(minimum)} on "
                "each would do, or add a device.",
                minimum,
            )
        first, *rest = (device for device, count in zip(devices, counts) for _ in range(count))
        if tied_output:
            return cls(first, tuple(rest), first)
        return cls(first, tuple(rest[:-1]), rest[-1])

    @property
    def devices(self) -> tuple[Any, ...]:
        """The distinct devices, in the order in which the forward pass reaches them."""
        return tuple(dict.fromkeys((self.input, *self.hidden, self.output)))

    @property
    def stages(self) -> tuple[tuple[Any, range], ...]:
        """Each run of consecutive hidden layers on one device, as `(device, layer indices)`."""
        runs = itertools.groupby(range(len(self.hidden)), self.hidden.__getitem__)
        members = ((device, list(indices)) for device, indices in runs)
        return tuple((device, range(run[0], run[-1] + 1)) for device, run in members)


def _hashable(device: Any) -> Hashable:
    return tuple(np.array(device, object).flat) if isinstance(device, list | np.ndarray) else device


def _count(layers: Any) -> int:
    if isinstance(layers, bool) or not isinstance(layers, numbers.Integral) or int(layers) < 0:
        raise ValueError(f"{layers!r} is not a number of layers. Give an integer, 0 or more.")
    return int(layers)


def _least_full_split(
    sizes: Sequence[float], capacities: Sequence[int]
) -> tuple[float, tuple[int, ...]]:
    """Divides `sizes`, in order, among devices so that the fullest device is as empty as possible.

    Returns two things: how full that device is, as a share, and each device's number of items.
    """
    totals = [0, *itertools.accumulate(sizes)]
    # Dynamic programming: `best[n]` is the best split of the first n items over the devices so far.
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, ())}
    complete = []
    for capacity in capacities[: len(sizes)]:
        earlier, best = best, {}
        for start, (share, counts) in earlier.items():
            for stop in range(start + 1, len(totals)):
                fullest = max(share, (totals[stop] - totals[start]) / capacity)
                if stop not in best or fullest <= best[stop][0]:
                    best[stop] = fullest, (*counts, stop - start)
        complete.append(best[len(sizes)])
    return min(complete, key=lambda split: split[0])
