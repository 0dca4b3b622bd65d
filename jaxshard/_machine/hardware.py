"""The description of a machine, and the presets."""

import math
import numbers
import re
from dataclasses import dataclass, replace

GiB = 2**30


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A machine, by the figures of one device, in SI units.

    The first five fields describe a flat machine, in which any device reaches any other.

    Attributes:
        flops: Matrix FLOP/s.
        memory_bytes: The memory that a program may use.
        memory_bandwidth: Bytes/s.
        link_bandwidth: Bytes/s, one way: of each link of a torus, or into the switch.
        link_latency: Seconds: for each hop of a torus, or for a collective through the switch.
        vector_flops: Elementwise operations/s. If `None`, only memory bandwidth bounds them.
        host_bandwidth: Bytes/s from the host, at which a batch is fed. If `None`, that is free.
        torus: The shape of the grid that links a node's devices. If `None`, a switch does.
        wraparound: For each axis of the torus, whether its ends are linked. Default: none are.
        nodes: The number of nodes (GPU hosts, or TPU slices), joined by a slower network.
        devices_per_node: Needed for several nodes without a torus.
        network_bandwidth: Bytes/s between nodes, for each device. Needed for several nodes.
        network_latency: Seconds for a collective that crosses nodes.
        platform: "tpu", "gpu" or "cpu": the compiler whose habits (tiles, fusion, overlap) are
            modelled. If `None`, costs are the bare roofline.
        name: What plans call this machine.
    """

    flops: float
    memory_bytes: float
    memory_bandwidth: float
    link_bandwidth: float
    link_latency: float
    vector_flops: float | None = None
    host_bandwidth: float | None = None
    torus: tuple[int, ...] | None = None
    wraparound: tuple[bool, ...] | None = None
    nodes: int = 1
    devices_per_node: int | None = None
    network_bandwidth: float | None = None
    network_latency: float = 3e-5
    platform: str | None = None
    name: str = "custom"

    def __post_init__(self) -> None:
        for field in ("flops", "memory_bytes", "memory_bandwidth", "link_bandwidth"):
            _check_figure(field, getattr(self, field))
        for field in ("link_latency", "network_latency"):
            _check_figure(field, getattr(self, field), may_be_zero=True)
        for field in ("vector_flops", "host_bandwidth", "network_bandwidth"):
            if getattr(self, field) is not None:
                _check_figure(field, getattr(self, field))
        for field in ("torus", "wraparound"):
            if getattr(self, field) is not None:
                object.__setattr__(self, field, tuple(getattr(self, field)))
        self._check_topology()

    def _check_topology(self) -> None:
        counts = (self.nodes, *(self.torus or ()), self.devices_per_node)
        if not all(n is None or (isinstance(n, numbers.Integral) and n > 0) for n in counts):
            raise ValueError("Hardware: nodes, devices_per_node and torus take positive integers.")
        if self.torus and self.devices_per_node not in (None, math.prod(self.torus)):
            raise ValueError("Hardware: devices_per_node contradicts torus. Give only the torus.")
        if self.wraparound is not None and len(self.wraparound) != len(self.torus or ()):
            raise ValueError("Hardware: wraparound needs one entry for each axis of torus.")
        if self.nodes > 1 and (self.network_bandwidth is None or self.device_count is None):
            raise ValueError(
                "Hardware: several nodes need network_bandwidth, and devices_per_node or torus."
            )
        if self.platform not in (None, "tpu", "gpu", "cpu"):
            raise ValueError(
                f'Hardware: platform={self.platform!r} is not "tpu", "gpu", "cpu" or None.'
            )

    @property
    def device_count(self) -> int | None:
        """`None` for a flat machine, which is as large as the devices that it is used with."""
        per_node = math.prod(self.torus) if self.torus else self.devices_per_node
        return per_node and per_node * self.nodes

    @classmethod
    def preset(cls, name: str) -> "Hardware":
        """A TPU slice such as "tpu-v5e:4x8", or GPUs such as "h100:4x8" (nodes x GPUs).

        A bare chip name, such as "h100", takes its size from the devices that it is used with.
        """
        match = re.fullmatch(r"([\w-]+)(?::([1-9]\d*(?:x[1-9]\d*)*))?", name.strip().lower())
        if match is None or match[1] not in CHIPS:
            raise ValueError(
                f'Unknown hardware {name!r}. Give "chip:shape", such as "tpu-v5e:4x8" or '
                f'"h100:2x8" (nodes x GPUs), where chip is one of {", ".join(CHIPS)}; or describe '
                "the machine with jaxshard.Hardware(...)."
            )
        chip = CHIPS[match[1]]
        if match[2] is None:
            return chip
        shape = tuple(int(size) for size in match[2].split("x"))
        if chip.platform == "tpu":
            rank = 3 if chip.name in _CUBE_CHIPS else 2
            if len(shape) != rank:
                example = "x".join("4" * rank)
                raise ValueError(
                    f'{name!r}: a slice has {rank} axes, as in "{chip.name}:{example}".'
                )
            return wired(chip, 1, shape)
        if len(shape) > 2:
            raise ValueError(f'{name!r}: give nodes x devices in each, as in "{chip.name}:2x8".')
        if len(shape) == 1 and chip.platform == "gpu" and shape[0] > _GPUS_PER_NODE:
            raise ValueError(
                f'{name!r}: a node holds 8. Give nodes x GPUs, as in "{chip.name}:2x8".'
            )
        return wired(chip, math.prod(shape[:-1]), shape[-1:])


def _check_figure(field: str, value: object, may_be_zero: bool = False) -> None:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (0 < number < math.inf or (may_be_zero and number == 0)):
        kind = "number that is not negative" if may_be_zero else "positive number"
        raise ValueError(f"Hardware: {field}={value!r} must be a finite {kind}, in SI units.")


def wired(chip: Hardware, nodes: int, shape: tuple[int, ...]) -> Hardware:
    """`nodes` nodes of `chip`, each a grid of `shape`."""
    if chip.platform != "tpu":
        (count,) = shape
        return replace(
            chip, nodes=nodes, devices_per_node=count, name=f"{chip.name}:{nodes}x{count}"
        )
    if chip.name in _CUBE_CHIPS:
        wraparound = (all(size % 4 == 0 for size in shape),) * len(shape)
    else:
        wraparound = tuple(size == 16 for size in shape)
    name = f"{chip.name}:{'x'.join(map(str, shape))}" + f" in {nodes} slices" * (nodes > 1)
    return replace(chip, nodes=nodes, torus=shape, wraparound=wraparound, name=name)


def _chip(
    name: str, flops: float, vector: float, gib: int, memory: float, link: float, network: float
) -> Hardware:
    is_tpu = name.startswith("tpu")
    return Hardware(
        name=name,
        platform="tpu" if is_tpu else "gpu",
        flops=flops,
        vector_flops=vector,
        # A TPU's runtime keeps a little. On a GPU, JAX takes 75% of what the driver leaves.
        memory_bytes=round((gib - 0.25 if is_tpu else gib * 0.74) * GiB),
        memory_bandwidth=memory,
        host_bandwidth=1.6e10 if is_tpu else 3.2e10,
        link_bandwidth=link,
        link_latency=1e-6 if is_tpu else 1e-5,
        network_bandwidth=network,
    )


_GPUS_PER_NODE = 8
_CUBE_CHIPS = ("tpu-v4", "tpu-v5p")  # these wrap around only in whole 4x4x4 cubes

# Figures from "How to Scale Your Model", but for the vector and host rates: those are estimates.
CHIPS = {
    chip.name: chip
    for chip in (
        _chip("tpu-v4", 2.75e14, 4.3e12, 32, 1.2e12, 4.5e10, 6.25e9),
        _chip("tpu-v5e", 1.97e14, 5e12, 16, 8.1e11, 4.5e10, 3.125e9),
        _chip("tpu-v5p", 4.59e14, 1.4e13, 96, 2.8e12, 9e10, 6.25e9),
        _chip("tpu-v6e", 9.2e14, 7e12, 32, 1.6e12, 9e10, 1.25e10),
        _chip("a100", 3.1e14, 1e13, 80, 2.0e12, 3e11, 2.5e10),
        _chip("h100", 9.9e14, 3e13, 80, 3.35e12, 4.5e11, 5e10),
        _chip("h200", 9.9e14, 3e13, 141, 4.8e12, 4.5e11, 5e10),
        _chip("b200", 2.25e15, 4e13, 192, 8e12, 9e11, 5e10),
        # One core for each device, exchanging data through memory.
        Hardware(
            name="cpu",
            platform="cpu",
            flops=2e10,
            vector_flops=2e9,
            memory_bytes=4 * GiB,
            memory_bandwidth=5e9,
            link_bandwidth=2e9,
            link_latency=2e-5,
            network_bandwidth=1e9,
            network_latency=1e-4,
        ),
    )
}
