"""Loading a 2 GB checkpoint onto 8 CPU devices, and planning large mappings. Needs Linux.

python -m benchmarks.checkpoints
"""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

from jaxshard import checkpoint

from .executor import high_water_bytes

TENSORS, SHAPE = 16, (8192, 4096)
TOTAL = TENSORS * SHAPE[0] * SHAPE[1] * 4
SPECS = {"rows": jax.P("x"), "columns": jax.P(None, "x")}
EXPERTS = 100
RULES = """
h.$LAYER_ID.e.$EXPERT_ID.w^T -> gate.$LAYER_ID.$EXPERT_ID, up.$LAYER_ID.$EXPERT_ID, fused_ffn
gate.$LAYER_ID.* -> layers.$LAYER_ID.gate, stack
up.$LAYER_ID.* -> layers.$LAYER_ID.up, stack
"""


def one_load(path: str, way: str, split: str, *process: str) -> dict:
    """`process` is an index and a port, to be one of two that have 4 devices each."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 if process else 8)
    if process:
        address = f"127.0.0.1:{process[1]}"
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, int(process[0]), **options)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), SPECS[split])
    target = checkpoint.abstract(checkpoint.describe(path), sharding)
    Path("/proc/self/clear_refs").write_text("5")
    memory, read, start = high_water_bytes(), _read_bytes(), time.perf_counter()
    if way == "jaxshard":
        tree = checkpoint.load(path, target, progress=False)
    else:
        tree = jax.device_put(load_file(path), sharding)
    jax.block_until_ready(tree)
    seconds, own = time.perf_counter() - start, TOTAL / jax.process_count()
    growth, share = (high_water_bytes() - memory) / own, (_read_bytes() - read) / TOTAL
    return {"seconds": seconds, "memory": growth, "read": share}


def _read_bytes() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def fresh(*arguments: object, processes: int = 1) -> dict:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    places = [(index, port) for index in range(2)] if processes == 2 else [()]
    commands = ([sys.executable, "-m", __spec__.name, *map(str, arguments + p)] for p in places)
    children = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    results = [json.loads(child.communicate()[0].splitlines()[-1]) for child in children]
    return {name: max(result[name] for result in results) for name in results[0]}


def loading(folder: Path) -> None:
    rng = np.random.default_rng(0)
    tensors = {f"w{i}": rng.random(SHAPE, np.float32) for i in range(TENSORS)}
    save_file(tensors, path := folder / "model.safetensors")
    checkpoint.save(folder / "orbax", tensors)
    del tensors
    for split in SPECS:
        turns = [[fresh(path, way, split) for way in ("jaxshard", "plain")] for _ in range(3)]
        ours, plain = (
            {k: statistics.median(r[k] for r in own) for k in own[0]} for own in zip(*turns)
        )
        print(
            f"{split}: {ours['seconds']:.2f} s, {ours['seconds'] / plain['seconds']:.2f} of "
            f"safetensors and device_put. Peak memory over the shards: {ours['memory']:.2f}, "
            f"against {plain['memory']:.2f}"
        )
        for source in (path, folder / "orbax"):
            half = fresh(source, "jaxshard", split, processes=2)
            share = (
                half["read"]
                * TOTAL
                / sum(f.stat().st_size for f in (source, *source.rglob("*")) if f.is_file())
            )
            print(
                f"  {source.name} in two processes: each reads {share:.3f}, "
                f"peak memory {half['memory']:.2f}"
            )


def mapping_seconds(tensors: int) -> float:
    """To check the statements, and to find the pieces of every destination."""
    layers, weight = range(tensors // EXPERTS), jax.ShapeDtypeStruct((256, 64), np.float32)
    stack = jax.ShapeDtypeStruct((EXPERTS, 64, 128), np.float32)
    sources = {f"h.{i}.e.{e}.w": weight for i in layers for e in range(EXPERTS)}
    wanted = {f"layers.{i}.{name}": stack for i in layers for name in ("gate", "up")}
    start = time.perf_counter()
    remapping = checkpoint.Remapping(sources, wanted, RULES)
    assert sum(len(remapping.pieces(key)) for key in wanted) == 2 * tensors
    return time.perf_counter() - start


def main() -> None:
    turns = [[mapping_seconds(count) for count in (5000, 50_000)] for _ in range(3)]
    few, many = map(statistics.median, zip(*turns))
    print(f"Planning 50,000 tensors over 5,000: {many / few:.1f} ({many:.1f} s)", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        loading(Path(folder))


if __name__ == "__main__":
    print(json.dumps(one_load(*sys.argv[1:]))) if sys.argv[1:] else main()
