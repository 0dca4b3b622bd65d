"""What `jaxshard.score` makes of the recipes of `mlp_train`, beside the referee's baselines.

python -m benchmarks.scores
"""

import json
from pathlib import Path

import jax
import numpy as np

import jaxshard

from .workloads import mlp_train


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    work = mlp_train.build("full")
    baselines = json.loads(
        Path(mlp_train.__file__).with_name("baselines").joinpath("mlp_train.json").read_text()
    )
    best = min(baseline["step_ms"] for baseline in baselines.values())
    for name, recipe in work.recipes.items():
        step, args = recipe(np.array(jax.devices())), jax.eval_shape(work.make_args)
        score = jaxshard.score(step, *args, hardware=f"tpu-{work.topology}")
        ratio = score.given.step_seconds / score.planned.step_seconds
        print(
            f"{name:6} over the plan, by score: {ratio:.2f}; "
            f"over the best recipe, by the referee: {baselines[name]['step_ms'] / best:.2f}"
        )


if __name__ == "__main__":
    main()
