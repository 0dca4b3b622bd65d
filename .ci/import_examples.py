"""Runs the import statements of every example, and nothing else of them."""

import ast
import sys
from pathlib import Path

examples = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(examples))
for path in sorted(examples.glob("*.py")):
    if "maxtext" in path.name:  # MaxText's tests run these, in an environment of their own.
        continue
    module = ast.parse(path.read_text())
    module.body = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(module, path, "exec"), {})
    print(f"The imports of {path.name} work.")
