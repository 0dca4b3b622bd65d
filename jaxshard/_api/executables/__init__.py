"""Executables lower, compile and run a function with its plan.

`executable.py` is the interface. `single.py` runs one program on one mesh, and `pipeline.py` runs
routines on a mesh for each stage. Both use `moves.py` to move arguments to the plan's shardings,
and `compiler_options.py` to pass on the options that the plan assumes.
"""
