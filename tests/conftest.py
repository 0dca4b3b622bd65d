import os

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}  # for subprocesses
# This halves compile times, and changes neither collectives nor buffers.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
for name in ("JAXSHARD_DEBUG", "JAXSHARD_DUMP_DIR"):
    os.environ.pop(name, None)
