"""One of two processes, which prints what it saw as JSON.

python -m tests.support.host INDEX COORDINATOR_PORT SCENARIO [ARGUMENT ...]
"""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxshard
from jaxshard import checkpoint
from jaxshard._api import agreement, timing
from jaxshard._pipeline.run import arrays as transfers
from jaxshard._plan import storage
from tests.support.common import (
    EAGER,
    assert_close,
    mesh,
    mlp_args,
    mlp_loss,
    mlp_step,
    normal,
    on,
    shaped,
)
from tests.support.layered import (
    assert_trains_as_jit,
    clipped_adam,
    mlp_case,
    plain_training,
    resumed,
    tokens,
    transformer_case,
    transformer_loss,
    transformer_weights,
)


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


def together():
    params, rows = mlp_args(batch=64)
    options = {"hardware": EAGER, "time_limit": [1e-9, 60][jax.process_index()]}
    step, score = (jaxshard.autoshard(f, **options) for f in (mlp_step, mlp_loss))
    batch = jaxshard.global_batch(np.split(rows, 2)[jax.process_index()])
    job = jaxshard.plan_together([(step, (params, batch)), (score, (params, batch))], [1, 10])
    loss = float(score(step(params, batch)[0], batch))
    return {"loss": loss, "plans": list(map(storage.dumps, job))}


def ruled():
    layer = jaxshard.sharding_rule("rows _, _ _ -> rows _")(lambda x, w: jnp.tanh(x @ w))
    (w, _), rows = mlp_args(batch=64)
    gradient = jaxshard.autoshard(jax.grad(lambda w, x: layer(x, w).sum()), hardware=EAGER)
    batch = jaxshard.global_batch(np.split(rows, 2)[jax.process_index()])
    total = jaxshard.autoshard(jnp.sum)(gradient(w, batch))
    return {"sum": float(total), "plan": storage.dumps(gradient.plan(w, batch))}


def padded(folder):
    """No side of the weights divides by the four devices, and one copy of them does not fit."""

    def update(w, x):
        return w - jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)

    w, x = normal(601, 503), normal(4, 601)
    step = jaxshard.autoshard(update, donate_argnums=0, memory_budget="1.1MiB")
    once = step(w, x)
    for name in "w.safetensors", "orbax":
        checkpoint.save(f"{folder}/{name}", {"w": once})
        loaded = checkpoint.load(f"{folder}/{name}", {"w": once})["w"]
        assert_close(jaxshard.join_stages(step(loaded, x)), update(update(w, x), x))
    return type(once).__name__


def pipeline(*ports):
    """Arrays go by `jax.device_put`, as between accelerators. Other scenarios use collectives."""
    port = ports[int(sys.argv[1])]  # Asking JAX for the index would start it before it is set up.
    jax.config.update("jax_cross_host_transfer_socket_address", f"127.0.0.1:{port}")
    jax.config.update("jax_cross_host_transport_addresses", "127.0.0.1:0")
    transfers._can_put_across_hosts = lambda array: True
    step, args = transformer_case(layers=4, stacked=True, microbatches=2)
    placement = jaxshard.Placement.even(range(2), 4)
    _, (params, _, losses) = assert_trains_as_jit(
        step, (*args, jax.random.key(0)), placement=placement, hardware=EAGER, recompute=[]
    )
    pieces = enumerate(params["blocks"]["up"].pieces)
    local = [layer for layer, piece in pieces if piece.addressable_shards]
    return {"losses": list(map(float, losses)), "local_layers": local}


def plain_pipeline():
    params, optimizer = transformer_weights(4, stacked=True), clipped_adam()
    args = params, jax.device_get(optimizer.init(params)), tokens()
    step = plain_training(transformer_loss, optimizer)
    plan, _ = assert_trains_as_jit(step, args, stages=2, microbatches=4, hardware=EAGER)
    return [len(stage.mesh.local_devices) for stage in plan.stages]


def unequal_stages(folder):
    """The larger stage spans both processes or lies in one, and comes first or last."""
    a, b, c, d = jax.devices()
    for groups in ((a,), (b, c, d)), ((a, b), (c,)), ((b, c), (d,)):
        placement = jaxshard.Placement.even(groups, 4)
        assert_trains_as_jit(*mlp_case(), placement=placement, hardware=EAGER, recompute=[])
    unequal = {"placement": jaxshard.Placement.even([(a,), (b, c, d)], 4), "recompute": []}
    assert_close(*resumed(folder, [unequal] * 2), rtol=1e-4)
    return True


def late_receiver():
    """The sender goes on into a collective, which takes all its threads, before the other asks."""
    devices = np.array(jax.devices())
    source, target = (on(jax.sharding.Mesh(half, "x"), "x") for half in np.split(devices, 2))
    rows = np.arange(4096, dtype=np.float32)
    array = jax.make_array_from_callback(rows.shape, source, rows.__getitem__, rows.dtype)
    agreement.finish_together(lambda: None, jax.devices())
    time.sleep(2 * jax.process_index())
    (sent,) = jax.block_until_ready(transfers.send([array], [target]))
    total = sum(int(shard.data.sum()) for shard in sent.addressable_shards)
    return agreement.agree_on_largest(lambda: total, jax.devices())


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


def host_values():
    w, rate = np.full((64, 32), 0.1), 0.1
    w[0, 0] = np.nan
    total = jaxshard.autoshard(lambda w, rate, n: jnp.nansum(w) * rate * n, hardware=EAGER)
    results = [float(total(w, rate, jnp.int32(1)))]
    # Any collective would wait for the process that is not making it.
    if jax.process_index() == 0:
        total.plan(w, rate, jnp.int32(1)).place(w, rate, jnp.int32(1))
    return [*results, float(total(w, rate, 2))]


def shared_hosts():
    """Each device's counterpart is in its own process, and then in the other."""
    a, b, c, d = jax.devices()
    step, args = mlp_case()
    for second in ((b, d), (d, b)):
        grid = jax.sharding.Mesh([(a, c), second], ("stage", "x"))
        assert_trains_as_jit(step, args, stages=2, mesh=grid, hardware=EAGER, recompute=[])
    return checked_memory()


def failing_compile():
    """Names what a pipeline's call raises when only the second stage fails to compile."""
    step, args = mlp_case()
    sharded = jaxshard.autoshard(step, stages=2, hardware=EAGER, recompute=[])
    if jax.process_index() == 1:
        failing = mock.Mock(side_effect=OSError("disk full"))
        mock.patch("jaxshard._api.executables.executable.compile_annotated", failing).start()
    try:
        sharded(*args)
    except OSError as error:
        return str(error)


def checked_memory():
    """Only the last stage compiles to more than the plan expects."""

    def loss(params, x):
        for w in params["layers"]:
            x = jnp.tanh(x @ w)
        return jnp.mean(jnp.sort(jnp.cumsum(x @ params["head"], -1), -1) ** 2)

    step = jaxshard.autoshard(
        jaxshard.value_and_grad(loss, microbatches=2),
        stages=2,
        recompute=[],
        check_memory=True,
        memory_budget=6_500_000,
    )
    params = {"layers": [shaped(16, 16)] * 4, "head": shaped(16, 4096)}
    try:
        return step.plan(params, shaped(256, 16)).peak_bytes
    except jaxshard.MemoryBudgetError as error:
        return -error.minimum_bytes


def slow_and_failing():
    """Counts the collectives during a slow solve, and names what a failing one raises."""
    agreement._HEARTBEAT_SECONDS, beats, maximum, raised = 0.01, [], agreement._maximum, []
    agreement._maximum = lambda *args: beats.append(0) or maximum(*args)
    plan = jaxshard.autoshard(mlp_step, devices=jax.local_devices()).plan(*mlp_args())

    def slow():
        while len(beats) < 20:
            time.sleep(0.01)
        return plan

    assert agreement.agree_on_plan(slow, jax.devices()).function == "mlp_step"
    for error in (jaxshard.PlanError("cut"), KeyboardInterrupt(), ZeroDivisionError("oops")):
        try:
            agreement.agree_on_plan(mock.Mock(side_effect=error), jax.devices())
        except BaseException as seen:
            raised.append(type(seen).__name__)
    largest = agreement.agree_on_largest(lambda: 2**40 + jax.process_index(), jax.devices())
    try:
        if jax.process_index() == 0:
            agreement.agree_on_largest(lambda: 1, jax.devices())
        else:
            agreement.agree_on_plan(lambda: plan, jax.devices())
    except jaxshard.PlanError as error:
        mismatch = str(error)
    return {"beats": len(beats), "raised": raised, "largest": largest, "mismatch": mismatch}


def measured_and_tuned():
    hardware = jaxshard.Hardware.measure()
    params, rows = mlp_args(batch=64)
    batch = jaxshard.global_batch(np.split(rows, 2)[jax.process_index()])
    step = jaxshard.autoshard(mlp_step, hardware=hardware, donate_argnums=0)
    tuning = step.tune(params, batch, candidates=3)
    _, loss = step.with_options(plan=tuning.best)(params, batch)
    links = sorted({curve.is_between_nodes for curve in hardware._calibration.curves})
    return {
        "links": links,
        "flops": hardware.flops,
        "best": storage.dumps(tuning.best),
        "table": tuning.tables(),
        "loss": float(loss),
    }


def late_and_failing_tuning():
    """Tunes while the second process is slow to place its arrays, and then while it fails to."""
    params, rows = mlp_args(batch=64)
    batch = jaxshard.global_batch(np.split(rows, 2)[jax.process_index()])
    step, place_all = jaxshard.autoshard(mlp_step, hardware=EAGER), timing.place_all
    assert step.plan(params, batch).collectives

    def late(*arguments):
        time.sleep(0.15)  # For each of three arrays.
        return place_all(*arguments)

    outcomes = []
    for placing in late, jax.errors.JaxRuntimeError("no room"), MemoryError("no host memory"):
        if jax.process_index() == 1:
            timing.place_all = mock.Mock(side_effect=placing)
        try:
            outcomes.append(step.tune(params, batch, candidates=1).candidates[0].measured_seconds)
        except (jaxshard.PlanError, MemoryError) as error:
            outcomes.append(f"{type(error).__name__}: {error}")
    return outcomes


def read_bytes():
    return int(Path("/proc/self/io").read_text().split()[1])


if __name__ == "__main__":
    index, coordinator, scenario, *arguments = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"127.0.0.1:{coordinator}",
        num_processes=2,
        process_id=int(index),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{coordinator}",
    )
    print(json.dumps(globals()[scenario](*arguments)))
