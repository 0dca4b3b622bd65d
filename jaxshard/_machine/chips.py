"""The datasheet figures of each known chip. To add a chip, append a `Chip` to `CHIPS`.

A chip's name becomes a preset, such as "tpu-v5e:4x8", and its `device_kind` lets it be recognised
among the devices that are present.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

GiB = 2**30


@dataclass(frozen=True)
class Torus:
    """The grid of direct links between neighbouring chips in a TPU slice, with `rank` axes."""

    rank: int
    wraparound: Callable[[tuple[int, ...]], tuple[bool, ...]]
    """Takes the shape of a slice, and returns whether the two ends of each axis are linked."""


class Cuda(NamedTuple):
    """The properties that XLA needs in order to compile for an NVIDIA GPU that is not present."""

    capability: tuple[int, int]
    multiprocessors: int
    gigahertz: float
    shared_kib: int
    """The shared memory of one streaming multiprocessor, in KiB."""
    l2_mib: int


@dataclass(frozen=True, kw_only=True)
class Chip:
    """The datasheet of one kind of accelerator. Figures are for one JAX device, in SI units.

    A *node* is a set of chips joined by fast links: a TPU slice, or the GPUs of one NVLink domain.

    Attributes:
        platform: The XLA backend: "tpu", "gpu" or "cpu".
        device_kind: A regular expression that matches `jax.Device.device_kind` for this chip.
        devices: How many JAX devices one chip holds. They share the chip's links.
        flops: Matmul FLOP/s by number format. A format that is not listed follows `FALLBACKS`.
        vector_flops: Elementwise operations per second.
        matrix_unit: The width of the matmul unit. A narrower matmul leaves part of the unit idle.
        memory_bytes: The memory that a program may use.
        tile: An array's last two dimensions are padded in memory to multiples of these sizes.
        on_chip_bytes: How many bytes of temporaries XLA keeps in on-chip memory, and not in HBM.
        link_bandwidth: Bytes/s in one direction, over one link of a torus or into a node's switch.
        torus: The grid of links between a node's chips, or `None` if they do not form a torus.
        has_switch: Whether a switch joins the chips of a node that has no torus. If not, each pair
            of chips has its own link, and `link_bandwidth` is the total over one chip's links.
        largest_node: The most chips that a node can have.
        host_shape: The shape of one host's grid of chips, or `None` if a host can have any number.
        host_bandwidth: Bytes/s from the host to the device.
        network_bandwidth: Bytes/s between nodes.
        overlaps_by_default: Whether XLA overlaps collectives with compute when no flag is set.
        calibrated_as: If this chip has no measured efficiencies, the chip to borrow them from.
        source: Where the figures come from.
    """

    name: str
    platform: str
    device_kind: str
    devices: int = 1
    flops: Mapping[str, float]
    vector_flops: float
    matrix_unit: int = 1
    memory_bytes: int
    memory_bandwidth: float
    tile: tuple[int, int] = (1, 1)
    on_chip_bytes: int = 0
    link_bandwidth: float
    link_latency: float
    torus: Torus | None = None
    has_switch: bool = True
    largest_node: int | None = None
    host_shape: tuple[int, ...] | None = None
    host_bandwidth: float | None = None
    network_bandwidth: float
    network_latency: float = 3e-5
    overlaps_by_default: bool = True
    cuda: Cuda | None = None
    calibrated_as: str | None = None
    source: str

    @property
    def peak_flops(self) -> float:
        """The matmul FLOP/s of the faster 16-bit format, which `Hardware.flops` states."""
        return max(self.flops["bfloat16"], self.flops.get("float16", 0))

    @property
    def is_rack(self) -> bool:
        """Whether one NVLink domain spans several hosts, as in a rack of 72 GB200s."""
        return not self.torus and math.prod(self.host_shape or ()) < (self.largest_node or 0)


FALLBACKS = {
    "int8": "bfloat16",
    "float8": "bfloat16",
    "float16": "bfloat16",
    "float32": "bfloat16",
    "float32_high": "float32",
    "float32_highest": "float32_high",
    "float64": "float32_highest",
}
"""If a chip lists no matmul rate for a number format, it uses the rate of the format given here."""


_BOOK = '"How to Scale Your Model", and JAX\'s own tables. The vector and host rates are estimates.'
_DATASHEET = "The maker's datasheet, without sparsity. The vector and network rates are estimates."
GPU_SHARE = 0.74
"""The share of a GPU's memory that a program may use. JAX takes 75% of the memory that is left
after the driver's own use."""
_PCIE_3, _PCIE_4, _PCIE_5 = 1.6e10, 3.2e10, 6.4e10


def _flat_torus(shape: tuple[int, ...]) -> tuple[bool, ...]:
    return tuple(size == 16 for size in shape)


def _torus_of_cubes(shape: tuple[int, ...]) -> tuple[bool, ...]:
    return (all(size % 4 == 0 for size in shape),) * len(shape)


def _tpu_rates(bfloat16: float, **others: float) -> dict[str, float]:
    """Returns matmul FLOP/s by number format. At high or highest precision, a TPU computes a
    float32 matmul as three or six bfloat16 matmuls."""
    passes = {"float32_high": 3, "float32_highest": 6}
    return {"bfloat16": bfloat16, **{name: bfloat16 / n for name, n in passes.items()}, **others}


def _gpu_rates(
    bfloat16: float, float32: float, float64: float, has_float8: bool = True
) -> dict[str, float]:
    """Returns matmul FLOP/s by number format. A float32 matmul runs as TensorFloat-32, except at
    the highest precision."""
    return {
        **dict.fromkeys(("int8", "float8") if has_float8 else ("int8",), 2 * bfloat16),
        "bfloat16": bfloat16,
        "float32": bfloat16 / 2,
        "float32_highest": float32,
        "float64": float64,
    }


def _usable(gibibytes: float) -> int:
    return round(gibibytes * GPU_SHARE * GiB)


# Defaults for each family of chips, which a chip may override. The tile and the on-chip memory are
# those of the chip on which the family's cost model was tuned: a TPU v5e or an H100.
tpu = partial(
    Chip,
    platform="tpu",
    matrix_unit=128,
    tile=(8, 128),
    on_chip_bytes=96 * 2**20,
    link_latency=1e-6,
    host_shape=(2, 2),
    host_bandwidth=1.6e10,
    calibrated_as="tpu-v5e",
    source=_BOOK,
)
gpu = partial(
    Chip,
    platform="gpu",
    matrix_unit=64,
    link_latency=1e-5,
    host_shape=(8,),
    largest_node=8,
    host_bandwidth=2.5e10,  # Two GPUs share a PCIe switch.
    network_bandwidth=5e10,
    calibrated_as="h100",
    source=_DATASHEET,
)

card = partial(gpu, link_bandwidth=_PCIE_4, network_bandwidth=1.5e9, overlaps_by_default=False)
"""Defaults for a GPU that has only PCIe, in a host on ordinary Ethernet."""

STAND_INS = {"tpu": "tpu-v5p", "gpu": "a100", "cpu": "cpu"}
"""For each platform, the known chip whose figures are used when a chip is not recognised."""

_A100 = gpu(
    name="a100",
    device_kind=r"A100([- ]SXM4?[- ]80GB)?$",
    flops=_gpu_rates(3.1e14, 1.95e13, 1.95e13, has_float8=False),
    vector_flops=1e13,
    memory_bytes=_usable(80),
    memory_bandwidth=2.0e12,
    link_bandwidth=3e11,
    network_bandwidth=2.5e10,
    overlaps_by_default=False,
    cuda=Cuda((8, 0), 108, 1.41, 164, 40),
    calibrated_as="a100",
)
_A100_40GB = replace(
    _A100,
    name="a100-40gb",
    device_kind=r"A100[- ]SXM4?[- ]40GB$",
    memory_bytes=_usable(40),
    memory_bandwidth=1.555e12,
)
_H100 = gpu(
    name="h100",
    device_kind=r"\bH100( 80GB HBM3| SXM5?)?$",
    flops=_gpu_rates(9.9e14, 6.7e13, 6.7e13),
    vector_flops=3e13,
    memory_bytes=_usable(80),
    memory_bandwidth=3.35e12,
    link_bandwidth=4.5e11,
    cuda=Cuda((9, 0), 132, 1.98, 228, 50),
)
_H200 = replace(
    _H100,
    name="h200",
    device_kind=r"\bH200$",
    memory_bytes=_usable(141),
    memory_bandwidth=4.8e12,
    calibrated_as="h200",
)
_B200 = gpu(
    name="b200",
    device_kind=r"\bB200$",
    flops=_gpu_rates(2.25e15, 7.5e13, 3.7e13),
    vector_flops=4e13,
    memory_bytes=_usable(178),
    memory_bandwidth=8e12,
    link_bandwidth=9e11,
    cuda=Cuda((10, 0), 148, 1.965, 228, 126),
    calibrated_as="b200",
)

CHIPS = [
    tpu(
        name="tpu-v4",
        device_kind=r"TPU v4$",
        flops=_tpu_rates(2.75e14),
        vector_flops=4.3e12,
        memory_bytes=round(30.75 * GiB),
        memory_bandwidth=1.2e12,
        link_bandwidth=4.5e10,
        torus=Torus(3, _torus_of_cubes),
        largest_node=4096,
        network_bandwidth=6.25e9,
    ),
    tpu(
        name="tpu-v5e",
        device_kind=r"TPU v5 ?(lite|e)$",
        flops=_tpu_rates(1.97e14, int8=3.94e14),
        vector_flops=5e12,
        memory_bytes=round(15.75 * GiB),
        memory_bandwidth=8.1e11,
        link_bandwidth=4.5e10,
        torus=Torus(2, _flat_torus),
        largest_node=256,
        network_bandwidth=3.125e9,
    ),
    tpu(
        name="tpu-v5p",
        device_kind=r"TPU v5p?$",
        flops=_tpu_rates(4.59e14, int8=9.18e14),
        vector_flops=1.4e13,
        memory_bytes=95 * GiB,
        memory_bandwidth=2.8e12,
        link_bandwidth=9e10,
        torus=Torus(3, _torus_of_cubes),
        largest_node=8960,
        network_bandwidth=6.25e9,
    ),
    tpu(
        name="tpu-v6e",
        device_kind=r"TPU v6 ?(lite|e)$",
        flops=_tpu_rates(9.2e14, int8=1.84e15),
        vector_flops=7e12,
        matrix_unit=256,
        memory_bytes=round(31.25 * GiB),
        memory_bandwidth=1.6e12,
        link_bandwidth=9e10,
        torus=Torus(2, _flat_torus),
        largest_node=256,
        host_bandwidth=3.2e10,
        network_bandwidth=1.25e10,
    ),
    tpu(
        name="tpu7x",
        device_kind=r"TPU ?7x$",
        devices=2,
        flops=_tpu_rates(2.31e15 / 2, float8=4.6e15 / 2),
        vector_flops=1.4e13,
        matrix_unit=256,
        memory_bytes=95 * GiB,
        memory_bandwidth=7.4e12 / 2,
        link_bandwidth=9e10,
        torus=Torus(3, _torus_of_cubes),
        largest_node=9216,
        network_bandwidth=1.25e10 / 2,
    ),
    _A100,
    _A100_40GB,
    replace(
        _A100,
        name="a100-pcie",
        device_kind=r"A100[- ](80GB PCIe|PCIE-80GB)$",
        memory_bandwidth=1.935e12,
        link_bandwidth=_PCIE_4,
    ),
    replace(
        _A100_40GB, name="a100-40gb-pcie", device_kind=r"A100-PCIE-40GB$", link_bandwidth=_PCIE_4
    ),
    card(
        name="t4",
        device_kind=r"\bT4$",
        # Its tensor cores take only float16 and int8.
        flops={"float16": 6.5e13, "int8": 1.3e14, "bfloat16": 8.1e12, "float64": 2.5e11},
        vector_flops=4e12,
        memory_bytes=_usable(15),
        memory_bandwidth=3.2e11,
        link_bandwidth=_PCIE_3,
        host_bandwidth=1.2e10,
        cuda=Cuda((7, 5), 40, 1.59, 64, 4),
    ),
    card(
        name="a10g",
        device_kind=r"\bA10G$",
        flops=_gpu_rates(7e13, 3.15e13, 4.9e11, has_float8=False),
        vector_flops=1.6e13,
        memory_bytes=_usable(22.5),
        memory_bandwidth=6e11,
        cuda=Cuda((8, 6), 80, 1.71, 100, 6),
    ),
    card(
        name="l4",
        device_kind=r"\bL4$",
        flops=_gpu_rates(1.21e14, 3.03e13, 4.7e11),
        vector_flops=1.5e13,
        memory_bytes=_usable(22.5),
        memory_bandwidth=3e11,
        cuda=Cuda((8, 9), 58, 2.04, 100, 48),
    ),
    card(
        name="l40s",
        device_kind=r"\bL40S$",
        flops=_gpu_rates(3.62e14, 9.16e13, 1.4e12),
        vector_flops=4.6e13,
        memory_bytes=_usable(45),
        memory_bandwidth=8.64e11,
        cuda=Cuda((8, 9), 142, 2.52, 100, 96),
    ),
    card(
        name="rtx6000-ada",
        device_kind=r"\bRTX 6000 Ada( Generation)?$",
        flops=_gpu_rates(3.64e14, 9.11e13, 1.4e12),
        vector_flops=4.6e13,
        memory_bytes=_usable(48),
        memory_bandwidth=9.6e11,
        cuda=Cuda((8, 9), 142, 2.505, 100, 96),
    ),
    # A GeForce halves its rate for floats when it accumulates in float32, as XLA has it do.
    card(
        name="rtx4090",
        device_kind=r"\bRTX 4090$",
        flops=_gpu_rates(1.652e14, 8.26e13, 1.3e12) | {"int8": 6.606e14},
        vector_flops=4.1e13,
        memory_bytes=_usable(24),
        memory_bandwidth=1.008e12,
        cuda=Cuda((8, 9), 128, 2.52, 100, 72),
    ),
    card(
        name="rtx5090",
        device_kind=r"\bRTX 5090$",
        flops=_gpu_rates(2.095e14, 1.048e14, 1.6e12) | {"int8": 8.38e14},
        vector_flops=5.2e13,
        memory_bytes=_usable(32),
        memory_bandwidth=1.792e12,
        link_bandwidth=_PCIE_5,
        cuda=Cuda((12, 0), 170, 2.41, 100, 96),
    ),
    _H100,
    replace(
        _H100,
        name="h100-pcie",
        device_kind=r"\bH100 PCIe$",
        flops=_gpu_rates(7.56e14, 5.1e13, 5.1e13),
        memory_bandwidth=2e12,
        link_bandwidth=_PCIE_5,
    ),
    replace(
        _H100,
        name="h100-nvl",
        device_kind=r"\bH100 NVL$",
        flops=_gpu_rates(8.35e14, 6e13, 6e13),
        memory_bytes=_usable(94),
        memory_bandwidth=3.9e12,
        link_bandwidth=_PCIE_5,
    ),
    _H200,
    replace(
        _H200,
        name="h200-nvl",
        device_kind=r"\bH200 NVL$",
        flops=_gpu_rates(8.35e14, 6e13, 6e13),
        link_bandwidth=_PCIE_5,
    ),
    _B200,
    replace(
        _B200,
        name="gb200",
        device_kind=r"\bGB200$",
        flops=_gpu_rates(2.5e15, 8e13, 4e13),
        memory_bytes=_usable(184),
        host_shape=(4,),
        largest_node=72,
    ),
    gpu(
        name="mi300x",
        device_kind=r"\bMI300X( OAM)?$",
        flops=_gpu_rates(1.307e15, 1.634e14, 1.634e14),
        vector_flops=4e13,
        memory_bytes=_usable(192),
        memory_bandwidth=5.3e12,
        link_bandwidth=7 * 6.4e10,
        has_switch=False,
        overlaps_by_default=False,
    ),
    Chip(
        name="cpu",
        platform="cpu",
        device_kind=r"^cpu$",
        flops={"bfloat16": 2e10},
        vector_flops=2e9,
        memory_bytes=4 * GiB,
        memory_bandwidth=5e9,
        link_bandwidth=2e9,
        link_latency=2e-5,
        network_bandwidth=1e9,
        network_latency=1e-4,
        source="Rough figures for one core to a device, exchanging data through memory.",
    ),
]
