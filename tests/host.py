"""One of two processes, which prints what it saw as JSON.

python -m tests.host INDEX COORDINATOR_PORT TRANSFER_PORT SCENARIO [ARGUMENT ...]
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import jaxshard
from jaxshard import checkpoint
from jaxshard._plan import storage

from .layered import assert_trains_as_jit, resumed, transformer_case
from .support import EAGER, assert_close, mesh, mlp_args, mlp_step, normal, on


def sharded():
    params, rows = mlp_args(batch=64)
    # Left to themselves, processes with such different limits would stop at different plans.
    limit = [1e-9, 60][jax.process_index()]
    step = jaxshard.autoshard(mlp_step, hardware=EAGER, donate_argnums=0, time_limit=limit)
    losses = []
    for _ in range(3):
        batch = jaxshard.global_batch(np.split(rows, 2)[jax.process_index()])
        params, loss = step(params, batch)
        losses.append(float(loss))

    try:
        jaxshard.autoshard(mlp_step, memory_budget=10).plan(params, batch)
    except jaxshard.MemoryBudgetError as error:
        minimum = error.minimum_bytes
    plan = storage.dumps(step.plan(params, batch))
    return {"losses": losses, "plan": plan, "minimum": minimum, "solved": "cvxpy" in sys.modules}


def pipeline():
    step, args = transformer_case(layers=4, stacked=True, microbatches=2)
    placement = jaxshard.Placement.even(range(2), 4)
    _, (params, _, losses) = assert_trains_as_jit(
        step, (*args, jax.random.key(0)), placement=placement, hardware=EAGER, recompute=[]
    )
    pieces = enumerate(params["blocks"]["up"].pieces)
    local = [layer for layer, piece in pieces if piece.addressable_shards]
    return {"losses": list(map(float, losses)), "local_layers": local}


def checkpoints(folder):
    pipelined = {"placement": jaxshard.Placement.from_stages([(0, 1), (1, 3)]), "recompute": []}
    got, want = resumed(f"{folder}/run", [pipelined, {}, pipelined])

    rows, path = on(mesh(4), "x"), f"{folder}/rows.safetensors.index.json"
    tree = {name: jax.device_put(normal(512, 1024), rows) for name in "ab"}
    checkpoint.save(path, tree, max_file_size="2MiB")
    checkpoint.load(path, tree)  # Imports read files too.
    before = read_bytes()
    loaded = checkpoint.load(path, tree)
    share = (read_bytes() - before) / (2 * 512 * 1024 * 4)
    assert_close(*jaxshard.join_stages((loaded, tree)))
    return {"got": got, "want": want, "share": share}


def read_bytes():
    return int(Path("/proc/self/io").read_text().split()[1])


if __name__ == "__main__":
    index, coordinator, transfers, scenario, *arguments = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cross_host_transfer_socket_address", f"127.0.0.1:{transfers}")
    jax.config.update("jax_cross_host_transport_addresses", "127.0.0.1:0")
    jax.distributed.initialize(
        f"127.0.0.1:{coordinator}",
        num_processes=2,
        process_id=int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{coordinator}",
    )
    print(json.dumps(globals()[scenario](*arguments)))
