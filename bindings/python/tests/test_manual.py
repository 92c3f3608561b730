"""The manual's samples, and the type stubs."""

import re
import sys
from pathlib import Path

from rig import output_of

MANUAL = Path(__file__).parents[3] / "docs/python.md"


def test_the_manuals_samples_run(monkeypatch):
    monkeypatch.setenv("BYWAY_BTL", "sm")
    samples = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    assert len(samples) >= 5
    for sample in samples:
        exec(sample, {})


def test_the_stubs_agree_with_the_module(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    # Before 3.12, Python has no name for the buffer protocol's method.
    Path("allowed").write_text("(byway._native.Window.__buffer__)?")
    stubtest = [sys.executable, "-m", "mypy.stubtest", "--allowlist", "allowed", "byway._native"]
    assert "Success" in output_of(stubtest)
