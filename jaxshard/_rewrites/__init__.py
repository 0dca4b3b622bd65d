"""Changes to a program that save memory or time, and leave its results as they were.

    remat/               recomputes or offloads the residuals that the backward pass needs
    experts/             makes each device sort only its own tokens, in a layer of experts
    microbatches/        splits the batch of a differentiated step, and accumulates its sums
    checkpoints.py       undoes the function's own `jax.checkpoint`s
    chunking.py          computes the largest temporary, usually the logits, a chunk at a time
    offloaded_state.py   keeps an optimizer's state in host memory
    partial_sums.py      sums accumulated gradients across devices once, after their loop
    stacking.py          stacks chains of ops that are alike, such as Muon's for each weight
    unrolling.py         unrolls a scan over layers inside a loop over microbatches
    wide_products.py     lets the matmul that makes a gradient add it to its total

A rewrite changes only the ops for which it is known to be exact, up to the order of floating-point
sums. `_search/` decides whether a rewrite is worth applying, by planning the program with the
rewrite and without it.

To add a rewrite:

1. Write a function from a jaxpr to a jaxpr in a file of its own. Read the jaxpr with `read_block`,
   and give `rewrite` a rule (`_jaxpr/blocks.py`). Ask `_jaxpr/dimensions.py` and
   `_jaxpr/linearity.py` about primitives, and add to their tables what is missing.
2. Where the rewrite cannot apply, return an `Obstacle` that names the op and its source line.
3. Add a field to `Rewrites` (`_program/annotations.py`), so that a saved plan can repeat the
   rewrite. The same program and field must always give the same ops in the same order, since a
   saved plan refers to ops by number.
4. In `_search/`, apply the field, and propose it for the programs that it may help.
5. Add a generator of random programs to `tests/support/random_rewrites.py`. The tests force the
   rewrite on, and compare the results with those of `jax.jit`.
"""
