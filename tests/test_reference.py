import dataclasses
import sys

from dap_serve import Prediction
from helpers.processes import ROOT, run_dap


def test_reference_is_current():
    expected = run_dap(ROOT / "scripts/generate_reference.py", program=sys.executable).stdout
    actual = (ROOT / "docs/reference.md").read_text()
    assert actual == expected, "Run: python scripts/generate_reference.py > docs/reference.md"


def test_reference_lists_inherited_fields():
    reference = (ROOT / "docs/reference.md").read_text()
    definition = reference.partition("class Prediction:")[2].partition("```")[0]
    assert all(f" {field.name}: " in definition for field in dataclasses.fields(Prediction))
