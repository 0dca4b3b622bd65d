"""Chooses a mesh, and a sharding on it for every value of one program.

Each op has a few ways to use a mesh axis, called strategies. For `x @ w`, or `i j, j k -> i k`, on
a mesh with the one axis `d`:

    d splits    x         w         result
    nothing     [-, -]    [-, -]    [-, -]
    i           [d, -]    [-, -]    [d, -]
    j           [-, d]    [d, -]    a partial sum
    k           [-, -]    [-, d]    [-, d]

A strategy costs compute time and memory. Where one op leaves a value in one sharding and the next
wants another, the reshard costs communication time. This package writes all those costs into
tables. From the tables, `_solver` picks the cheapest strategies that fit in memory.

Once for each program, whatever the mesh:

    groups.py        gathers the ops that take one strategy together. Start here.
    analysis/        predicts fusions, work and buffers
    backends/        what XLA does differently on TPUs, GPUs and CPUs
    model.py         runs the analyses, merges repeated layers, and returns a `Model`
    join.py          makes one graph of several programs that share arrays

For each mesh:

    strategies.py    lists each group's strategies, and the shardings that they give
    resharding.py    finds the collectives that lead from one sharding to another
    costs/           turns the model into tables of seconds and bytes
    mesh_search.py   solves the tables of each mesh, and keeps the best

From the answer:

    decisions.py     looks up the chosen shardings, and the collectives between them
    constraints.py   chooses the sharding constraints that make XLA follow them
    spans.py         adds up the time, memory and collectives of a range of ops
    descriptions.py  names what each mesh axis does, such as "FSDP"
    notes.py         tells the user of wasted work
"""
