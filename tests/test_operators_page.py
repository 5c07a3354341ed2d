import os
import subprocess
import sys
from pathlib import Path

import onnx

from onnx2jax.core.registry import find

ROOT = Path(__file__).parent.parent


def test_the_page_lists_what_the_registry_holds():
    # In a process of its own, whose registry no other test has added to.
    command = [sys.executable, ROOT / "tools" / "operators_page.py", "--check"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert result.returncode == 0, result.stderr


def test_every_form_of_every_standard_operator_is_registered():
    schemas = onnx.defs.get_all_schemas_with_history()
    assert {s.name for s in schemas if not find(s.name, s.domain, max(s.since_version, 7))} == {"Constant"}
