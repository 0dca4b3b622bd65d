"""Executables lower, compile and run a function with its plan.

`executable.py` has the base class. `single.py` runs one program on one mesh. `pipeline.py` runs
many small programs, and gives each stage its own mesh. Those two use `arguments.py` to move the
arguments to the plan's shardings. `copies.py` keeps the arrays that a job moves once for many
calls.
"""
