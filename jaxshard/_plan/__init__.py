"""The planner's answer as data, and the ways to save it, show it and check it.

A `Plan` is an immutable record of shardings and modelled costs. Showing, comparing or exporting one
needs neither the function nor its devices, so it can be done from a file on any machine.

    >>> import jax
    >>> import jaxshard
    >>> negate = jaxshard.autoshard(lambda x: -x, hardware="tpu-v5e:2x4")
    >>> plan = negate.plan(jax.ShapeDtypeStruct((8192, 1024), "float32"))
    >>> [(array.path, array.bytes_per_device // 2**20) for array in plan.stages[0].arguments]
    [('x', 4)]

In the order in which data flows:

    from_sharding.py    builds a plan from the solution for one mesh
    from_pipeline.py    builds a plan from the result of a pipeline search
    budget.py           the default memory budget, and the error when no plan fits
    divisibility.py     tells which arrays are replicated only because of their shapes
    record.py           a plan's fields, whose parts are in stage.py and pipeline.py
    plan.py             the public `Plan`: the record, with methods for what follows
    storage.py          saves and loads JSON, and checks.py validates what was loaded
    export.py           writes Python source for plain `jax.jit`
    hlo/                reads collectives and memory from a compiled program
    reports/            the results of `verify`, `why`, `sweep`, `score` and `tune`
    views/              arranges a plan as tables and charts
    render/             renders those as text or HTML
"""
