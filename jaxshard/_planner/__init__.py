"""From a graph and a machine to a plan: search the meshes, then write down what was chosen."""
