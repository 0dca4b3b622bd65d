"""From a function to a graph, and from a plan back into the module. Only this touches MLIR."""
