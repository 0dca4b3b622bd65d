"""Picks one choice for each node, for the least cost, with live memory under a budget.

The solver knows nothing of tensors. `ilp` states the problem exactly; the other modules shrink it
to a size that HiGHS solves in a moment:

    search      prices memory, and mixes the priced optima into a plan that fits
    branch      splits on the sizes of large buffers, where prices alone miss the best plan
    pairwise    minimises costs with no memory rows, by way of
    eliminate   exact removal of nodes with at most two neighbours, and
    messages    a lower bound, and a ranking of each node's choices
    forbidden   rules out the choices that lead to a forbidden pair
"""
