"""The entry points, and the way from a call to its result.

`autoshard` plans once for each signature of a function, as `jax.jit` compiles once:

    call  ->  Request  ->  Job  ->  Attempt  ->  Plan  ->  Executable  ->  result
         parse       trace     search       write     apply           run

    >>> import jax.numpy as jnp
    >>> import jaxshard
    >>> double = jaxshard.autoshard(lambda x: 2 * x)
    >>> double.plan(jnp.ones(8)) is double.plan(jnp.zeros(8))  # one signature, so one plan
    True

From the call down to the search:

    autoshard.py     the decorator, and its cache of executables
    options.py       checks the options
    calls.py         splits a call into static arguments and arrays
    frameworks.py    packs Flax NNX and Equinox objects into plain pytrees
    specialize.py    gets a plan from the user, the cache or the planner, and checks that it fits
    planner.py       plans twice if the function has calls with a sharding rule
    idle.py          plans for fewer of the devices, if their number is awkward
    jobs.py          traces the call as its options ask, and runs the search

Those use:

    tracing.py            traces a call into a `Program`, with the shardings that the user pinned
    target.py             decides which devices to plan for
    stages.py             reads from the options which pipelines may be tried
    layered.py            reads the traced step as a loop over microbatches
    reuse.py              checks that a saved plan applies to the call
    like.py               finds the arrays that the call shares with the plan in `like=`
    cache.py              keeps plans between processes
    compiler_options.py   lets the user's XLA options override the plan's
    executables/          lower, compile and run a plan
    absent.py             compiles for a machine that is not present
    agreement.py          makes the processes of a multi-host job agree on one plan
    debug.py              shows the planner's work

The other entry points:

    together.py      `plan_together`, which plans several functions as one job
    verify.py        `.verify`, which compares the compiled program with the plan
    score.py         `score`, which compares the user's own shardings with a plan
    sizing.py        `.largest_batch`, and the batch sizes of `.sweep`
    tune.py          `.tune`, which picks among plans by timing them with `timing.py`
    cli.py           the `jaxshard` command
"""
