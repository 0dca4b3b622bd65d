"""Reads and rewrites any jaxpr. This part knows nothing of plans, costs or machines.

There are two ways to change a jaxpr. `map_equations` swaps single equations at any depth, and
keeps the nesting. `rewrite` works on a `Block`, whose calls are inlined, and may replace an
equation by any traced function.

    equations.py     lists of equations: their data flow, and the `Builder` that writes them
    blocks.py        `Block`, `rewrite`, and the `Loop` that writes a scan
    rows.py          writes a block in which stacked arrays are held row by row
    traversal.py     `nested`, `map_equations`, and questions about a whole jaxpr
    dimensions.py    what each primitive does to dimensions, and how to run it on a slice
    indexing.py      looks into the indices of gathers and scatters
    linearity.py     which primitives are linear
    fingerprint.py   tells whether two jaxprs are the same program
    scopes.py        carries marks and source lines from a jaxpr into its StableHLO
    compat.py        all that is assumed of JAX beyond its documentation

To let the rewrites slice one more primitive, add it to the table in `dimensions.py`.
"""
