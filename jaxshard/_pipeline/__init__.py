"""Pipeline parallelism: gives each stage some of the layers, and streams microbatches through.

The step is divided into layers, and each forward or backward pass of a layer becomes a small
program, a *routine*. The routines' shardings are chosen once for each size of stage, before the
layers are given to stages. That gives each layer a time and a size. From
those, an ILP chooses where to cut and what to recompute. The step runs as a flat list of routine
calls and transfers.

>>> import jax, jax.numpy as jnp, jaxshard
>>> def loss(weights, x):
...     for w in weights:
...         x = jnp.tanh(x @ w)
...     return x.mean()
>>> step = jaxshard.autoshard(jax.grad(loss), stages=2, microbatches=4)
>>> plan = step.plan([jnp.eye(8)] * 2, jnp.ones((16, 8)))
>>> [layer.stage for layer in plan.layers[1:-1]]  # all but the input and output layers
[0, 1]

The files, in the order in which data flows:

    layers/             traces the loop over microbatches, and finds the layers in it
    routines/           splits the step into routines: forward, backward and update, by layer
    catalogue.py        lists the routines that a plan might run, and the arrays between them
    shard_routines.py   shards all routines for one size of stage, and prices each layer
    schedules.py        orders each stage's tasks: GPipe, 1F1B, interleaved and zero bubble
    tasks.py            the records of a schedule, and the simulator that times one
    placement.py        `Placement`, the user's own choice of a device for each layer
    cuts.py             the ILP that chooses the cuts, and what each layer recomputes
    run/                lists the step's instructions, and executes them
"""
