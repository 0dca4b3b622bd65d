"""`ShardedFunction.tune`, which picks among different plans by running them.

`tune.py` is the entry. It plans what `rivals.py` lists, compiles each, and has `race.py` time them.
Whatever decides the next step, such as the clock, is agreed among all processes first.
"""
