"""The chips, how they are wired, and what a collective costs on a mesh of them."""
