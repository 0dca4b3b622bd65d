"""Builds MaxText's own `train_step` from its flags, with every cloud feature turned off."""

import os

# The first variable stubs all of Google Cloud. Nothing may look for a metadata server.
os.environ.update(DECOUPLE_GCLOUD="TRUE", NO_GCE_CHECK="true", HF_HUB_OFFLINE="1")

import contextlib
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import maxtext
import numpy as np
from flax.core.spmd import logical_axis_rules
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train, train_compile
from maxtext.utils import max_utils, maxtext_utils, sharding

OFFLINE = """
    run_name=offline skip_jax_distributed_system=True dataset_type=synthetic steps=100
    enable_checkpointing=False enable_tensorboard=False log_config=False jax_cache_dir=
    enable_goodput_recording=False monitor_goodput=False enable_gcp_goodput_metrics=False
"""


class Training(NamedTuple):
    """MaxText's step as its trainer jits it, and the shapes and shardings of a state and a batch.

    The trainer calls `step` under `jax.set_mesh(mesh)`.
    """

    config: Any
    mesh: jax.sharding.Mesh
    step: Any
    shapes: tuple
    shardings: tuple


def parse(words):
    """Turns words such as "steps=100" into a dict of flags."""
    return dict(word.split("=", 1) for word in words)


@contextlib.contextmanager
def training(flags, devices):
    """Enters the settings in which MaxText traces its step, but for the mesh. Yields a `Training`.

    `flags` is a dict of MaxText's flags. `devices` is indexed by node and by place in the node.
    """
    machine = {
        "internal_compile": True,
        "internal_compile_num_devices": devices.size,
        "num_slices": len(devices),
        "base_output_directory": tempfile.gettempdir(),
    }
    words = [
        f"{name}={value}" for name, value in (flags | parse(OFFLINE.split()) | machine).items()
    ]
    base = Path(maxtext.__file__).parent / "configs/base.yml"
    with jax.default_prng_impl("unsafe_rbg"):
        config = pyconfig.initialize(["train", str(base), *words])
        with _config(
            "jax_remove_size_one_mesh_axis_from_type", config.remove_size_one_mesh_axis_from_type
        ):
            mesh = _mesh(config, devices)
            job = Training(config, mesh, *_jitted_step(config, mesh))
            with logical_axis_rules(config.logical_axis_rules):
                yield job


@contextlib.contextmanager
def _config(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def _mesh(config, devices):
    """MaxText's mesh: a grid of nodes, in which each node is a grid of devices."""
    nodes, per_node = devices.shape
    outer = max_utils.fill_unspecified_mesh_axes(list(config.dcn_parallelism), nodes, "DCN")
    inner = max_utils.fill_unspecified_mesh_axes(list(config.ici_parallelism), per_node, "ICI")
    places = np.arange(per_node).reshape(inner)
    node = np.kron(np.arange(nodes).reshape(outer), np.ones_like(places))
    return jax.sharding.Mesh(devices[node, np.tile(places, outer)], tuple(config.mesh_axes))


def _jitted_step(config, mesh):
    """Returns the step, and the shapes and shardings of its state and batch."""
    shapes, _, state, _, graph = train_compile.get_shaped_inputs(mesh, config)
    weights, state = sharding.maybe_update_params_sharding_with_opt(config, state)
    state = sharding.build_zero1_input_state_mesh_shardings(config, state, weights)
    batch = sharding.get_input_data_sharding(config, mesh)
    step, ins, outs, _, _ = maxtext_utils.get_functional_train_with_signature(
        train.train_step, batch, state, graph, config, weights
    )
    return jax.jit(step, in_shardings=ins, out_shardings=outs, donate_argnums=0), shapes, ins
