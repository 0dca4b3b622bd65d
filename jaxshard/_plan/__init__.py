"""The planner's answer as data, and the ways to save it, show it and check it.

A `Plan` is an immutable record of shardings and modelled costs. Showing, comparing or exporting a
plan needs neither the function nor its devices, so it can be done from a file on any machine.

    >>> import jax
    >>> import jaxshard
    >>> negate = jaxshard.autoshard(lambda x: -x, hardware="tpu-v5e:2x4")
    >>> plan = negate.plan(jax.ShapeDtypeStruct((8192, 1024), "float32"))
    >>> [(array.path, array.bytes_per_device // 2**20) for array in plan.stages[0].arguments]
    [('x', 4)]

In the order in which data flows:

    from_search.py      builds a plan from the search's best attempt, with the next three files
    from_sharding.py    builds a plan from the solution for one mesh
    residuals.py        lists the values that a plan recomputes or offloads
    budget.py           the default memory budgets, and the error when no plan fits
    record.py           the fields of a plan
    stage.py            the part of a plan that runs on one mesh, with its arrays
    plan.py             the public `Plan`: the record, with methods that call the files below
    job_plan.py         the public `JobPlan`: several plans that were made together
    storage.py          saves a plan as JSON, and loads and checks one
    export.py           writes a plan as Python source for plain `jax.jit`
    trainer_settings.py states a plan as degrees of parallelism, and as logical axis rules
    hlo.py              reads the collectives and the memory of a compiled program
    reports/            what a plan prints, and the results of `diff`, `verify`, `score` and others
    document.py         renders any report as text or as HTML, styled by style.css
"""
