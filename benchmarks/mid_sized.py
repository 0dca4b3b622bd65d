"""Steps that take a fraction of a second on 8 simulated CPU devices."""

from dataclasses import replace
from types import ModuleType
from unittest import mock

from .workloads import llama_train, mlp_train, resnet_train
from .workloads.base import Workload

SIZES = {
    mlp_train: {"embed": 512, "hidden": 2048, "batch": 1024},
    llama_train: {"embed": 256, "mlp": 896, "head_dim": 32, "vocab": 2048, "seq": 64},
    resnet_train: {"width": 16, "batch": 64},
}


def build(module: ModuleType) -> Workload:
    with mock.patch.dict(module.CONFIGS, tiny=replace(module.CONFIGS["tiny"], **SIZES[module])):
        return module.build("tiny")
