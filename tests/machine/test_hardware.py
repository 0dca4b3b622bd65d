"""Presets and collective costs, against the worked results of "How to Scale Your Model"."""

import math
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import jaxshard
from jaxshard import Hardware
from jaxshard._machine.hardware import assumed_hardware
from jaxshard._machine.network import CollectiveKind
from jaxshard._machine.topology import LogicalMesh, described, detected
from tests.support.common import shaped


def network(name, *sizes):
    """The book's figures are for bandwidth alone."""
    hardware = replace(Hardware.preset(name), link_latency=0, network_latency=0)
    count = hardware.device_count
    layout = LogicalMesh(tuple("xyz"[: len(sizes)]), sizes, tuple(range(count)))
    return described(hardware, count).network(layout, layout.names)


def gather_seconds(a_network, whole_bytes, *axes):
    members = math.prod(a_network.sizes[axis] for axis in axes)
    return a_network.cost(CollectiveKind.ALL_GATHER, axes).seconds(whole_bytes / members)


def test_gather_over_an_unwrapped_v5e_axis():
    seconds = gather_seconds(network("tpu-v5e:4x4", 4, 4), 2 * 2048 * 8192, 0)
    assert seconds == pytest.approx(560e-6, rel=0.01)


def test_gathers_in_a_v4_cube():
    cube, size = network("tpu-v4:4x4x4", 4, 4, 4), 2 * 1024 * 4096
    assert gather_seconds(cube, size / 4, 0) == pytest.approx(23e-6, rel=0.02)
    assert gather_seconds(cube, size, 0, 1) == pytest.approx(46e-6, rel=0.02)


def test_gather_in_a_node_of_h100s():
    assert gather_seconds(network("h100:1x8", 8), 536e6, 0) == pytest.approx(1.04e-3, rel=0.01)


@pytest.mark.parametrize(("axes", "tokens"), [((0,), 2550), ((0, 1, 2), 850)])
def test_tokens_below_which_data_parallelism_on_v5p_is_network_bound(axes, tokens):
    # For each weight, the backward pass takes 4 FLOPs a token and all-reduces 2 bytes.
    cube = network("tpu-v5p:4x4x4", 4, 4, 4)
    reduce_seconds = cube.cost(CollectiveKind.ALL_REDUCE, axes).seconds(2)
    assert reduce_seconds * cube.hardware.flops / 4 == pytest.approx(tokens, rel=0.01)


def test_best_split_of_64_v5p_chips_is_16_fsdp_by_4_tensor():
    cube, tokens, embed, hidden = network("tpu-v5p:4x4x4", 4, 4, 4), 48_000, 8192, 32_768

    def seconds(fsdp):
        """Weights move over two axes of the cube, and activations over the third."""
        weights, activations = 2 * embed * hidden / (64 / fsdp), 2 * tokens * embed / fsdp
        return max(gather_seconds(cube, weights, 0, 1), gather_seconds(cube, activations, 2))

    assert min([1, 2, 4, 8, 16, 32, 64], key=seconds) == 16


@pytest.mark.parametrize(
    ("name", "wraparound"),
    [
        ("tpu-v5e:8x16", (False, True)),
        ("tpu-v6e:16x16", (True, True)),
        ("tpu-v5p:4x4x8", (True, True, True)),
        ("tpu-v4:2x4x4", (False, False, False)),
    ],
)
def test_wraparound(name, wraparound):
    assert Hardware.preset(name).wraparound == wraparound


def test_interleaved_groups_share_links():
    line = network("tpu-v5e:1x8", 4, 2)
    assert gather_seconds(line, 4.5e10, 0) == pytest.approx(3 / 4 * 2)
    assert gather_seconds(line, 4.5e10, 1) == pytest.approx(1 / 2)


def test_the_network_between_nodes_is_slower_than_nvlink():
    cluster = network("h100:2x8", 2, 8)
    assert gather_seconds(cluster, 1e9, 0) == pytest.approx(1e9 / 2 / 5e10)
    assert gather_seconds(cluster, 1e9, 1) == pytest.approx(1e9 * 7 / 8 / 4.5e11)


@pytest.mark.parametrize(
    "chip",
    [
        "tpu-v4:2x2x2",
        "tpu-v5e:2x4",
        "tpu-v5p:2x2x2",
        "tpu-v6e:2x4",
        "a100:8",
        "h100:1x8",
        "H200:2x4",
        "b200:1x8",
    ],
)
def test_a_large_matmul_takes_about_its_roofline_time(chip):
    size = 16384
    plan = jaxshard.autoshard(jnp.matmul, hardware=chip, carried={}).plan(
        *[shaped(size, size, dtype=jnp.bfloat16)] * 2
    )
    assert isinstance(plan.mesh, AbstractMesh)
    assert 1 <= plan.step_seconds / (2 * size**3 / 8 / plan.hardware.flops) <= 1.8


@pytest.mark.parametrize(
    ("shape", "sizes"), [("4x4", {(8, 2), (4, 4)}), ("2x3", {(2, 3)}), ("1x5", set())]
)
def test_meshes_of_two_axes_use_each_device_once(shape, sizes):
    hardware = Hardware.preset(f"tpu-v5e:{shape}")
    meshes = described(hardware, hardware.device_count).meshes(2)
    assert {tuple(sorted(m.sizes)) for m in meshes} == {tuple(sorted(s)) for s in sizes}
    assert all(sorted(m.order) == list(range(hardware.device_count)) for m in meshes)


def topology_of(devices):
    return detected(devices, assumed_hardware(devices))


def fake_devices(kind, platform, places, **extras):
    def device(i, place):
        fields = {name: make(i) for name, make in extras.items()}
        where = {"coords": place} if platform == "tpu" else {}
        return SimpleNamespace(
            device_kind=kind, platform=platform, memory_stats=dict, **where, **fields
        )

    return [device(i, place) for i, place in enumerate(places)]


def test_reads_a_tpu_slice():
    places = [(x, y, 0) for y in range(4) for x in range(2)]
    devices = fake_devices("TPU v5 lite", "tpu", places, process_index=lambda i: i // 4)
    topology = topology_of(devices)
    assert topology.hardware == Hardware.preset("tpu-v5e:2x4")
    np.testing.assert_array_equal(topology.coordinates[:, 1:], np.array(places)[:, :2])


@pytest.mark.parametrize("per_process", [1, 8])
def test_reads_gpu_nodes(per_process):
    devices = fake_devices(
        "NVIDIA H100 80GB HBM3",
        "gpu",
        range(16),
        process_index=lambda i: i // per_process,
        slice_index=lambda i: i // 8,
    )
    assert topology_of(devices).hardware == Hardware.preset("h100:2x8")


def test_an_unknown_device_gets_a_warning_with_a_description_that_works():
    devices = fake_devices("Acme 9000", "gpu", range(4), process_index=lambda i: 0)
    with pytest.warns(jaxshard.ShardingWarning, match="Acme 9000") as caught:
        topology_of(devices)
    example = str(caught[0].message).partition("hardware=")[2]
    assert isinstance(eval(example, {"jaxshard": jaxshard}), Hardware)


def test_on_cpu_real_work_is_sharded_and_trivial_work_is_not_communicated():
    matmul = jaxshard.autoshard(lambda a, b: jax.nn.softmax(a @ b).sum(0))
    assert (
        matmul.plan(shaped(2048, 512), shaped(512, 512)).step_seconds < 2 * 2048 * 512**2 / 2e10 / 4
    )
    assert matmul.plan(shaped(8, 8), shaped(8, 8)).collectives == ()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"flops": 0}, "flops=0 must be a finite positive"),
        ({"link_latency": -1}, "link_latency=-1"),
        ({"memory_bytes": "16GiB"}, "memory_bytes='16GiB'"),
        ({"nodes": 2}, "need network_bandwidth"),
        ({"wraparound": (True,)}, "one entry for each axis"),
        ({"platform": "fpga"}, '"tpu", "gpu", "cpu"'),
    ],
)
def test_a_bad_description_names_the_field(fields, message):
    good = {
        "flops": 1,
        "memory_bytes": 1,
        "memory_bandwidth": 1,
        "link_bandwidth": 1,
        "link_latency": 0,
    }
    with pytest.raises(ValueError, match=message):
        Hardware(**good | fields)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb-pcie"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA GB200", "gb200"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA L40", None),
        ("NVIDIA GH200 480GB", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_a_card_is_never_taken_for_a_faster_one_in_silence(kind, name):
    devices = fake_devices(kind, "gpu", range(4), process_index=lambda i: 0)
    if name is None:
        with pytest.warns(jaxshard.ShardingWarning, match="no figures"):
            topology_of(devices)
    else:
        assert topology_of(devices).hardware == Hardware.preset(f"{name}:1x4")


def compile_only(partition_size):
    """The attributes of compile-only GPUs in hosts of 4. Only `coords` tells the partition."""
    return {
        "client": lambda i: SimpleNamespace(runtime_type="compile_only_runtime"),
        "coords": lambda i: [i // partition_size, i % partition_size // 4, i % 4],
        "slice_index": lambda i: 0,
        "partition_index": lambda i: 0,
    }


@pytest.mark.parametrize(
    ("kind", "count", "extras", "name"),
    [
        ("NVIDIA GB200", 144, {"slice_index": lambda i: i // 72}, "gb200:2x72"),
        ("NVIDIA H200", 16, {"slice_index": lambda i: i // 8}, "h200:2x8"),
        ("NVIDIA H200", 16, {"slice_index": lambda i: 0}, "h200:4x4"),
        ("NVIDIA H200", 16, {}, "h200:4x4"),
        ("NVIDIA H200", 16, {"partition_index": lambda i: i // 8}, "h200:2x8"),
        ("NVIDIA H200", 8, {"partition_index": lambda i: 0}, "h200:1x8"),
        ("AMD Instinct MI300X", 16, {"partition_index": lambda i: i // 8}, "mi300x:2x8"),
        ("NVIDIA H200", 8, compile_only(partition_size=8), "h200:2x4"),
        ("NVIDIA GB200", 16, compile_only(partition_size=8), "gb200:2x8"),
        ("NVIDIA GB200", 144, compile_only(partition_size=72), "gb200:2x72"),
    ],
)
def test_a_gpus_node_is_its_nvlink_domain(kind, count, extras, name):
    topology = topology_of(
        fake_devices(kind, "gpu", range(count), process_index=lambda i: i // 4, **extras)
    )
    assert topology.hardware == Hardware.preset(name)
    assert kind != "NVIDIA GB200" or len(set(topology.hosts())) == count // 4


def test_reads_slices_of_chips_that_hold_two_devices():
    places = [(x, y, 0) for _ in range(3) for x in range(2) for y in range(2) for _ in range(2)]
    extras = {"process_index": lambda i: i // 8, "slice_index": lambda i: i // 8}
    topology, preset = (
        topology_of(fake_devices("TPU7x", "tpu", places, **extras)),
        Hardware.preset("tpu7x:2x2x1*3"),
    )
    assert topology.hardware == preset == Hardware.preset(preset.name) and preset.device_count == 24
    np.testing.assert_array_equal(topology.coordinates, described(preset, 24).coordinates)


def test_two_devices_of_a_chip_share_its_links():
    chips = network("tpu7x:2x1x1", 2, 2)
    assert gather_seconds(chips, 9e10, 0, 1) == pytest.approx(1 / 2)
    assert gather_seconds(chips, 9e10, 0) == pytest.approx(1)
    assert gather_seconds(chips, 9e10, 1) < 0.1


def test_with_no_switch_a_pair_has_one_link():
    assert gather_seconds(network("mi300x:1x8", 4, 2), 6.4e10, 1) == pytest.approx(1 / 2)


@pytest.mark.parametrize(
    "name", ["tpu-v5e:2x2", "tpu-v5e:4x8", "tpu-v5e:3x4", "tpu-v4:2x2x2", "tpu-v5p:2x4x4"]
)
def test_the_devices_of_an_axis_form_a_ring_of_real_links(name):
    topology = described(hardware := Hardware.preset(name), hardware.device_count)
    (mesh,) = topology.meshes(1)
    places = topology.coordinates[list(mesh.order)]
    assert sorted(mesh.order) == list(range(len(topology)))
    assert set(np.abs(places - np.roll(places, 1, axis=0)).sum(axis=1)) == {1}


@pytest.mark.parametrize("name", ["tpu-v5e:32x32", "h100:1x16"])
def test_a_machine_that_is_not_built_draws_a_warning(name):
    with pytest.warns(jaxshard.ShardingWarning, match="no such machine is built"):
        Hardware.preset(name)
