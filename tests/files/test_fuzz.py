import subprocess
import sys
from pathlib import Path


def test_a_mutated_model_loads_or_raises_our_error():
    command = [sys.executable, "-m", "tests.files.fuzz", "0", "400"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
