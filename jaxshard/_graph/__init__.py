"""The program as plain data. Nothing here knows JAX, MLIR or a mesh."""
