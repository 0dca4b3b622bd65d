"""Two real processes on loopback."""

import contextlib
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxshard
from jaxshard._machine.topology import described
from tests.support.common import assert_close, mlp_args, mlp_loss, mlp_step, run_python

pytestmark = pytest.mark.slow


def free_ports():
    """Below those that the system hands out, which a process could take before it is bound."""
    for port in range(20_000 + os.getpid() % 1000 * 10, 32_000):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


PORTS = free_ports()


def in_two_processes(scenario, *arguments, threads=2):
    """Each has two devices. With only as many threads, a collective can take them all."""
    port = next(PORTS)
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env["PJRT_NPROC"] = str(threads)

    def run(index):
        printed = run_python("-m", "tests.support.host", index, port, scenario, *arguments, env=env)
        return json.loads(printed.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_a_pipeline_runs_across_two_processes():
    first, second = in_two_processes("pipeline", next(PORTS), next(PORTS), threads=16)
    assert first["losses"] == second["losses"]
    assert (first["local_layers"], second["local_layers"]) == ([0, 1], [2, 3])


def test_a_step_with_a_plain_gradient_is_pipelined_across_two_processes():
    assert in_two_processes("plain_pipeline", threads=16) == [[2, 0], [0, 2]]


@pytest.mark.long
def test_stages_of_unequal_sizes_train_and_resume_across_two_processes(tmp_path):
    assert in_two_processes("unequal_stages", tmp_path, threads=16) == [True, True]


def test_a_transfer_arrives_though_its_sender_has_gone_on_into_a_collective():
    assert in_two_processes("late_receiver") == [sum(range(4096))] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="Bytes read are counted by Linux.")
@pytest.mark.long
def test_training_resumes_across_two_processes_and_each_reads_its_own_half(tmp_path):
    for seen in in_two_processes("checkpoints", tmp_path):
        assert seen["got"] == pytest.approx(seen["want"], rel=1e-4)
        assert seen["share"] == pytest.approx(0.5, abs=0.01)


def test_two_processes_plan_one_job():
    first, second = in_two_processes("together")
    params, x = mlp_args(batch=64)
    assert first == second
    assert first["loss"] == pytest.approx(float(mlp_loss(mlp_step(params, x)[0], x)), rel=1e-5)


def test_two_processes_share_one_plan_and_train_as_one():
    first, second = in_two_processes("sharded")
    (params, x), losses = mlp_args(batch=64), []
    for _ in range(3):
        params, loss = mlp_step(params, x)
        losses.append(float(loss))
    assert first["losses"] == second["losses"] == pytest.approx(losses, rel=1e-5)
    assert first["plan"] == second["plan"]
    assert json.loads(second["plan"])["timed_out"]
    assert json.loads(second["plan"])["stages"][0]["collectives"]
    assert first["minimum"] == second["minimum"] > 10
    assert not second["solved"]


def test_padded_state_trains_and_resumes_across_two_processes(tmp_path):
    assert in_two_processes("padded", tmp_path) == ["PaddedArray"] * 2


def test_a_ruled_function_is_split_across_two_processes():
    first, second = in_two_processes("ruled")
    (w, _), x = mlp_args(batch=64)
    assert first == second
    assert first["sum"] == pytest.approx((x.T @ (1 - np.tanh(x @ w) ** 2)).sum(), rel=1e-4)
    assert any(json.loads(first["plan"])["splits"][0]["axes"])


def test_two_processes_measure_one_machine_and_tune_to_one_plan():
    first, second = in_two_processes("measured_and_tuned", threads=8)
    assert first == second
    assert first["loss"] == pytest.approx(float(mlp_step(*mlp_args(batch=64))[1]), rel=1e-5)
    assert first["links"] == [False, True]
    assert sum(row["runs"] > 0 for row in first["table"]["summary"]) == 3


def test_tuning_times_no_wait_for_a_late_process_and_leaves_none_waiting_for_a_failed_one():
    first, second = in_two_processes("late_and_failing_tuning", threads=8)
    assert first[0] == second[0] < 0.2  # The second process is 0.45 seconds late.
    assert first[1].endswith("it failed in another process") and second[1].endswith("no room")
    assert first[2].startswith("MemoryError") and first[2].endswith("no host memory")
    assert second[2] == "MemoryError: no host memory"


def test_in_one_process_the_global_batch_is_the_local_one():
    batch = {"x": np.ones((16, 3), np.float32), "odd": np.arange(5, dtype=np.int32)}
    assert_close(jaxshard.global_batch(batch), batch)
    with pytest.raises(ValueError, match=r"batch\['step'\] is a scalar"):
        jaxshard.global_batch({"step": 3})


def test_host_scalars_and_nans_are_placed_with_no_collective():
    assert in_two_processes("host_values") == [pytest.approx([20.47, 40.94], rel=1e-4)] * 2


def test_stages_that_share_hosts_run_and_checking_memory_ends_alike_everywhere():
    first, second = in_two_processes("shared_hosts")
    assert first == second


def test_a_slow_or_failing_solve_leaves_no_process_waiting():
    first, second = in_two_processes("slow_and_failing")
    assert first["beats"] == second["beats"] > 20
    assert first["raised"] == ["PlanError", "KeyboardInterrupt", "ZeroDivisionError"]
    assert second["raised"] == ["PlanError", "KeyboardInterrupt", "RuntimeError"]
    assert first["largest"] == second["largest"] == 2**40 + 1
    assert first["mismatch"] == second["mismatch"] and "out of step" in first["mismatch"]


def test_a_stage_that_fails_to_compile_leaves_no_process_waiting():
    first, second = in_two_processes("failing_compile")
    assert second == "disk full"
    assert "process 1" in first and first.endswith("disk full")


@pytest.mark.parametrize("name", ["tpu-v4:2x2x4", "tpu-v5p:4x4x4", "tpu-v5e:4x8"])
@pytest.mark.parametrize("count", [2, 4])
def test_stages_are_cut_along_hosts(name, count):
    hardware = jaxshard.Hardware.preset(name)
    topology = described(hardware, hardware.device_count)
    hosts = [
        {(x // 2, y // 2, *z) for _, x, y, *z in topology.coordinates[list(stage)].tolist()}
        for stage in topology.submeshes(count)
    ]
    assert sum(map(len, hosts)) == len(set().union(*hosts))
