"""Drivers take one signature of a function to a plan, and the plan to an executable.

`specialize.py` is the entry. Its `Driver` (`driver.py`) is `ruled.py`, which plans twice if there
are ruled calls. Each time, `single.py` plans one program, or `pipeline.py` plans stages and
recomputation, with `request.py`. For one program, `rewrites.py` tries changes to it,
`planner.py` plans each, and `retention.py` alternates between its sharding and its residuals.
`reuse.py` applies an earlier plan, and `cache.py` keeps plans between processes. `progress.py` and
`debug.py` show the work.
"""
