"""One of two processes: `python -m tests.host PORT INDEX`. Prints what it saw, as JSON."""

import json
import sys

import jax
import numpy as np

import jaxshard
from jaxshard._plan import storage

from .support import EAGER, mlp_args, mlp_step

port, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    f"127.0.0.1:{port}",
    num_processes=2,
    process_id=index,
    cluster_detection_method="deactivate",
    coordinator_bind_address=f"127.0.0.1:{port}",
)

params, rows = mlp_args(batch=64)
# Left to themselves, processes with such different limits would stop at different plans.
step = jaxshard.autoshard(mlp_step, hardware=EAGER, donate_argnums=0, time_limit=[1e-9, 60][index])
losses = []
for _ in range(3):
    batch = jaxshard.global_batch(np.split(rows, 2)[index])
    params, loss = step(params, batch)
    losses.append(float(loss))

try:
    jaxshard.autoshard(mlp_step, memory_budget=10).plan(params, batch)
except jaxshard.MemoryBudgetError as error:
    minimum = error.minimum_bytes

report = {"losses": losses, "plan": storage.dumps(step.plan(params, batch)), "minimum": minimum}
print(json.dumps(report | {"solved": "cvxpy" in sys.modules}))
