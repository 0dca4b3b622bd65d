"""The examples, and the code in the manual, run as they stand."""

import functools
import os
import re
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from tests.support.common import ROOT, run_python

pytestmark = pytest.mark.examples


def example(path):
    """Such as with_flax_nnx.py, under the marker of its framework."""
    return pytest.param(path.name, marks=getattr(pytest.mark, path.stem.rpartition("_")[2]))


@pytest.mark.parametrize(
    "name", ["transformer.py", "experts.py", *map(example, sorted(ROOT.glob("examples/with_*")))]
)
def test_the_loss_falls(name, tmp_path):
    settings = {
        "KERAS_HOME": str(tmp_path),
        "JAXSHARD_DUMP_DIR": str(tmp_path),
    }
    printed = run_python(f"examples/{name}", env=os.environ | settings)
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", printed)]
    assert losses[-1] < losses[0] / 2
    (plan,) = tmp_path.glob("train_step.*/plan.txt")
    assert re.search(r"\[[^\]]*x[^\]]*\]", plan.read_text())


PAGES = "tour", "inspecting", "sizes", "kernels", "experts", "memory", "pipelines", "checkpoints"
PAGES += "tuning", "jobs"


@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    script = tmp_path / "page.py"
    script.write_text(f"import os\nos.chdir({str(tmp_path)!r})\n" + "\n".join(blocks))
    assert "Plan for train_step" in run_python("-W", "error::UserWarning", script)


RECIPES = re.findall(
    r"## An? (\w+)\n.*?Add to `(\S+)`:\s+```python\n(.*?)```\s+```python\n(.*?)```",
    (ROOT / "docs/extending.md").read_text(),
    re.DOTALL,
)


@pytest.mark.parametrize("name", ["op", "chip", "schedule"])
def test_a_recipe_works_by_changing_one_file(name, tmp_path):
    ((_, file, addition, check),) = (recipe for recipe in RECIPES if recipe[0] == name)
    shutil.copytree(ROOT / "jaxshard", tmp_path / "jaxshard")
    (script := tmp_path / "check.py").write_text(check)  # It imports the copy beside it.
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1
    (tmp_path / file).write_text(f"{(tmp_path / file).read_text()}\n\n{addition}")
    run_python(script)


def test_the_walk_through_quotes_what_the_code_prints(tmp_path):
    page = (ROOT / "docs/how-it-works.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (script := tmp_path / "page.py").write_text(f"import sys\nsys.stderr = sys.stdout\n{example}")
    printed = run_python(script, env=os.environ | {"JAXSHARD_DEBUG": "1"}).splitlines()
    quoted = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)).splitlines()
    assert len(quoted) > 20
    assert [q for q in quoted if not any(q in line for line in printed)] == []


def test_the_tour_quotes_the_real_model_as_it_is():
    quoted = re.findall(r"```py\n(.*?)```", (ROOT / "docs/tour.md").read_text(), re.DOTALL)
    script = (ROOT / "examples/smollm2.py").read_text()
    assert quoted
    assert [line for line in "".join(quoted).splitlines() if line not in script] == []


@pytest.fixture(scope="module")
def run_on_smollm2():
    """Downloads SmolLM2, and returns a function that runs an example on it."""
    # Its tests are not marked `nnx`, or CI would run them again with that framework's tests.
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    try:
        for name in "model.safetensors", "tokenizer.json", "config.json":
            hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    except Exception as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    # With no optimisation, the model itself would take minutes.
    return functools.partial(run_python, env=os.environ | {"XLA_FLAGS": ""})


def test_smollm2_agrees_with_numpy_learns_its_lesson_and_resumes_on_fewer_devices(
    run_on_smollm2, tmp_path
):
    printed = run_on_smollm2("examples/smollm2.py", tmp_path)
    lines = dict(re.findall(r"^(\w+): (.*)$", printed, re.MULTILINE))
    assert re.findall(r"^plan: .* over (\d)", printed, re.MULTILINE) == ["4", "2"]
    assert float(lines["logits"].split()[1]) < 1e-3
    assert "Quill" not in lines["before"] and lines["after"] == "'A heron named Quill.'"
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", printed)]
    assert losses[-1] < losses[0] / 10
    went_on, resumed = (list(map(float, lines[name].split())) for name in ("next", "resumed"))
    assert resumed == pytest.approx(went_on, rel=5e-3)


@pytest.mark.long
def test_serving_gives_the_tokens_of_jit_and_a_new_bucket_moves_no_weight(run_on_smollm2):
    printed = run_on_smollm2("examples/serve.py")
    assert "Plan for prefill, decode" in printed
    assert re.search(r"kernel.*\[[^\]]*x[^\]]*\].*prefill, decode$", printed, re.MULTILINE)
    moved = re.findall(r"bucket (.*): (\d+) weights moved", printed)
    assert moved == [("(4, 24)", "0"), ("(2, 32)", "0")]
    assert "The capital of France is Paris." in printed
    ((matches, served),) = re.findall(r"jax.jit agrees on (\d+) of (\d+) tokens", printed)
    assert int(matches) == int(served) > 20


@pytest.mark.long
def test_reinforcement_raises_the_reward_and_leaves_the_reference_behind(run_on_smollm2):
    printed = run_on_smollm2("examples/reinforce.py")
    assert "Plan for rollout, log_probs, update" in printed
    rounds = re.findall(r"reward (\S+), KL (\S+),", printed)
    rewards, kls = ([float(x) for x in column] for column in zip(*rounds))
    assert min(rewards[-2:]) > rewards[0] + 0.2
    assert abs(kls[0]) < 1e-3 and kls[-1] > 0.1  # The policy starts as the reference.
