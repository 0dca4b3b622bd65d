"""MaxText's own `train_step` for a tiny Llama, and arguments for it."""

import contextlib

from examples import _maxtext  # Before MaxText, whose cloud features it turns off.

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from maxtext.utils import accelerator_to_spec_map

MACHINES = accelerator_to_spec_map.UserFacingNameToSystemCharacteristics
"""How MaxText describes each machine that it can compile for in that machine's absence."""

TINY = """
    hardware=cpu override_model_config=True attention=dot_product dtype=float32
    base_emb_dim=128 base_mlp_dim=256 head_dim=16 base_num_query_heads=8 base_num_kv_heads=8
    base_num_decoder_layers=2 vocab_size=512 max_target_length=64 max_prefill_predict_length=16
    per_device_batch_size=2 warmup_steps_fraction=0.0 learning_rate=1e-3
"""
WIDE = ["base_emb_dim=2048", "base_mlp_dim=32768", "per_device_batch_size=1"]
"""Flags for large weights and few tokens, with which MaxText's default mesh is a poor one."""


@contextlib.contextmanager
def training():
    """Enters the settings in which MaxText's trainer calls its step.

    Yields the step as the trainer jits it, and a function that makes its arguments.
    """
    flags = _maxtext.parse(["model_name=llama3-8b", *TINY.split()])
    with _maxtext.training(flags, np.array([jax.devices()])) as job, jax.set_mesh(job.mesh):
        yield job.step, lambda: jax.device_put(_arguments(job.config, *job.shapes), job.shardings)


def on_two_nodes(words):
    """Enters `_maxtext.training` for a Llama with the flags in `words`."""
    flags = _maxtext.parse(["model_name=llama3-8b", *words])
    return _maxtext.training(flags, np.reshape(jax.devices(), (2, -1)))


def _arguments(config, state, batch):
    """Random weights and tokens, and a fresh optimizer, with the shapes of `state` and `batch`."""
    rng = np.random.default_rng(0)

    def leaf(path, like):
        name = jax.tree_util.keystr(path)
        if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.random.split(jax.random.key(0), like.shape)
        if "optimizer" in name or not jnp.issubdtype(like.dtype, jnp.floating):
            return np.zeros(like.shape, like.dtype)
        return rng.normal("scale" in name, 0.05, like.shape).astype(like.dtype)

    shape, rows = batch["inputs"].shape, {}
    for name in "inputs", "targets":
        rows[name] = rng.integers(1, config.vocab_size, shape, np.int32)
        rows[f"{name}_position"] = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
        rows[f"{name}_segmentation"] = np.ones(shape, np.int32)
    return jax.tree.map_with_path(leaf, state), rows
