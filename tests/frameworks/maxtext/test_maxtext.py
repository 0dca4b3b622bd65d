"""Each test imports MaxText itself, so that this file can be collected where MaxText is absent."""

import os
import shlex

import jax
import numpy as np
import pytest

import jaxshard
from jaxshard._api.absent import topology_of
from jaxshard._sharding.backends import BACKENDS
from tests.support.common import ROOT, run_python

pytestmark = [
    pytest.mark.maxtext,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(flax|maxtext).*"),
]


def after_two_steps(step, state, batch):
    """The metrics and the optimizer's moments, by path. The second step's depend on the first
    step's weights, which are left out because Adam magnifies the rounding in them."""
    for _ in range(2):
        state, metrics = step(state, batch)
    leaves = jax.tree.leaves_with_path((state, metrics))
    floats = {jax.tree_util.keystr(path): x for path, x in leaves if x.dtype == np.float32}
    return {path: np.asarray(x) for path, x in floats.items() if x.size and "['model']" not in path}


def test_a_tiny_llama_trains_as_under_jit():
    from . import job

    with job.training() as (jitted, make_arguments):
        step = jaxshard.autoshard(jitted)
        assert step.plan(*make_arguments()).collectives
        want, got = (after_two_steps(each, *make_arguments()) for each in (jitted, step))
    assert got.keys() == want.keys()
    assert want["[1]['scalar']['learning/loss']"] > 1
    assert any("optimizer" in path and x.any() for path, x in want.items())
    for path, x in want.items():
        assert np.abs(got[path] - x).max() <= 1e-3 * np.abs(x).max(), path


def test_the_printed_flags_give_maxtext_the_degrees_of_the_plan():
    from . import job

    machine, words = "h100:2x4", [*job.TINY.split(), *job.WIDE]
    printed = run_python("examples/maxtext_flags.py", "llama3-8b", machine, *words)
    flags = shlex.split(printed.partition("Add to MaxText's flags:\n")[2].splitlines()[0])

    with job.on_two_nodes(words) as default:
        step = jaxshard.autoshard(
            default.step, hardware=machine, ignore_pins=True, ignore_remat=True
        )
        degrees = step.plan(*default.shapes).degrees
    with job.on_two_nodes([*words, *flags]) as advised:
        config = advised.config
    axes = zip(config.mesh_axes, config.ici_parallelism, config.dcn_parallelism)
    assert {axis: (ici, dcn) for axis, ici, dcn in axes if ici * dcn != 1} == degrees
    assert advised.mesh.shape != default.mesh.shape
    assert "query_proj" in config.tensors_on_device  # There is memory to spare.


def test_xla_reads_the_printed_options(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from maxtext_flags import xla_words

    words = " ".join(map(xla_words, BACKENDS["gpu"].overlap_options.values()))
    assert "all_gather" in words
    # XLA ends its process if it cannot read a word.
    run_python("-c", "import jax; jax.devices()", env=os.environ | {"XLA_FLAGS": words})


def test_each_absent_tpu_slice_is_described_as_maxtext_describes_it():
    from . import job

    slices = {name: own for name, own in job.MACHINES.items() if own.platform == "tpu"}
    assert {name.partition("-")[0] for name in slices} == {"v4", "v5e", "v5p", "v6e", "tpu7x"}
    for name, own in slices.items():
        generation, shape = name.partition("-")[0], own.topology_name.partition(":")[2]
        chip = generation if generation.startswith("tpu") else f"tpu-{generation}"
        hardware = jaxshard.Hardware.preset(f"{chip}:{shape}")
        assert hardware.device_count == own.devices_per_slice, name
        assert topology_of(hardware, hardware.device_count) == {
            "platform": "tpu",
            "topology_name": own.topology_name,
            "chip_config_name": own.chip_config_name,
            "chips_per_host_bounds": list(own.chips_per_host_bounds),
            "wrap": list(own.wrap),
            "num_slices": 1,
        }, name
