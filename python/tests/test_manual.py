import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_first_program_runs(run):
    program = (ROOT / "docs/python.md").read_text().split("```python\n")[1].split("```")[0]
    assert run(program + "print(pages.sum())", before="") == str(7 << 15)


def test_the_example_runs():
    example = ROOT / "python/examples/paged_copy.py"
    assert "both ways" in subprocess.check_output([sys.executable, example], text=True, timeout=50)
