"""The examples, and the code in the manual, run as they stand."""

import os
import re

import pytest

from .support import ROOT, run_python


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/[a-z]*.py")))
def test_the_loss_falls(name, tmp_path):
    settings = {
        "KERAS_BACKEND": "jax",
        "KERAS_HOME": str(tmp_path),
        "JAXSHARD_DUMP_DIR": str(tmp_path),
    }
    printed = run_python(f"examples/{name}", env=os.environ | settings)
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", printed)]
    assert losses[-1] < losses[0] / 2
    (plan,) = tmp_path.glob("train_step.*/plan.txt")
    assert re.search(r"\[[^\]]*x[^\]]*\]", plan.read_text())


@pytest.mark.parametrize("page", ["tour", "inspecting", "pipelines"])
def test_the_code_of_a_page(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    script = tmp_path / "page.py"
    script.write_text(f"import os\nos.chdir({str(tmp_path)!r})\n" + "\n".join(blocks))
    assert "Plan for train_step" in run_python("-W", "error::UserWarning", script)
