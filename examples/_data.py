"""A regression problem for the framework examples, on 8 simulated CPU devices."""

import jax
import numpy as np

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

FEATURES, HIDDEN, TARGETS = 64, 512, 8


def batches(count=20):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(FEATURES, TARGETS)).astype(np.float32) / FEATURES**0.5
    for _ in range(count):
        x = rng.normal(size=(256, FEATURES)).astype(np.float32)
        yield x, x @ truth
