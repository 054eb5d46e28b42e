import subprocess
import sys

import pytest

from helpers.processes import ROOT


def test_readers_reject_mutated_files_without_crash_or_hang(full_stack, tmp_path):
    pytest.importorskip("atheris")
    command = [sys.executable, ROOT / "tests/fuzz_readers.py", full_stack.location, "corpus"]
    result = subprocess.run(
        [*command, "-seed=1", "-runs=5000", "-timeout=10"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    assert "Done 5000 runs" in result.stderr
