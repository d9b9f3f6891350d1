import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.serve.support import need

# The new network has only a loopback, and every process ends with the first.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.mark.thorough
def test_two_replicas_serve_through_the_loss_of_one(tiny_bundle):
    works = shutil.which("unshare") and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    need(works, "this needs `unshare`, `ip` and the right to make namespaces")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # a short path, as Ray puts sockets under it
        result = subprocess.run(
            [*ISOLATED, sys.executable, "-m", "tests.serve.ray_scenario", tiny_bundle],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"HOME": home, "RAY_TMPDIR": home},
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert result.returncode == 0, result.stdout + result.stderr
