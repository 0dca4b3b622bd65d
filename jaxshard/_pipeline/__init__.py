"""Plans a pipeline: shards its routines, prices its layers, cuts them, and writes the plan down.

profile ─► pricing ─► search ─► summary
"""
