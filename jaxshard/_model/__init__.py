"""What the program will compute, move and keep, in terms that hold on every mesh.

graph ─► groups ─┬─► work ─────► overlap ─┬─► tying ─► Model
      └► fusion ─┴─► liveness ────────────┘
"""
