"""Predicts how XLA will compile a program. These predictions do not depend on the mesh.

fusion.py          which ops are fused, and so which values are stored
memory_order.py    which dots read an argument in the memory layout in which it arrived
host_transfers.py  which arrays are copied to or from the host
work.py            the memory accesses, arithmetic and matmuls of each group of ops
liveness.py        which buffers are held, and when
batch.py           which dimension of each value is the batch
weights.py         which arguments are weights, and which weight each value serves
overlap.py         how much compute each reshard could hide behind
"""
