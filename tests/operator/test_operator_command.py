import subprocess
import sys
from pathlib import Path

import oarlock_operator


def test_without_its_libraries_the_command_names_the_extra():
    flags = ["--engine-image=engine", "--operator-namespace=system"]
    done = subprocess.run(
        [sys.executable, "-S", "-m", "oarlock_operator.cli", *flags],  # -S hides all that is installed.
        env={"PYTHONPATH": str(Path(oarlock_operator.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr == "oarlock-operator: No module named 'kopf'; install oarlock[operator].\n"
