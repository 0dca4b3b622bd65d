"""The entry points, and the way from a call to its result.

`autoshard` plans once for each signature of a function, as `jax.jit` compiles once. A *driver*
makes the plan, and an *executable* runs it:

    call -> Call -> Program -> Plan -> Executable -> result
        parse   trace     solve   apply         run

    >>> import jax.numpy as jnp
    >>> import jaxshard
    >>> double = jaxshard.autoshard(lambda x: 2 * x)
    >>> double.plan(jnp.ones(8)) is double.plan(jnp.zeros(8))  # one signature, so one plan
    True

In the order in which data flows:

    autoshard.py          the decorator, and its cache of executables
    options.py            checks the options, with pipeline_options.py
    calls.py              splits a call into static arguments and arrays
    frameworks.py         packs Flax NNX and Equinox objects into plain pytrees
    tracing.py            traces the call into a `Program`, with its pins
    target.py             decides which devices to plan for
    drivers/              search for a plan, or check a saved one
    executables/          lower, compile and run the plan
    absent/               compiles for a machine that is not present
    agreement.py          keeps several processes in step through both

Built on those:

    traced.py             what `.trace` returns
    verify.py             `.verify`, which compares the compiled program with the plan
    score.py              `score`, which compares the user's own shardings with a plan
    sizing.py             `.largest_batch`, and the batch sizes of `.sweep`
    tuning/               `.tune`, which picks among different plans by running them
    global_batch.py       `global_batch`, which joins the batches of several processes
    cli.py                the `jaxshard` command
"""
