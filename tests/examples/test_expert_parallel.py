"""The example runs under torchrun, and its ranks agree with the one-process layer."""

import os
import re
import subprocess
import sys
from pathlib import Path


def test_two_ranks():
    example = Path(__file__).parents[2] / "examples/expert_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [*torchrun, *meeting, example]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180, check=False)
    assert done.returncode == 0, done.stderr
    lines = sorted(re.findall(r"experts (\d) to (\d), (\d+) tokens by \w+, ([\d.]+)% from", done.stdout))
    assert [line[:3] for line in lines] == [("0", "3", "64"), ("4", "7", "32")]
    assert all(float(line[3]) < 1 for line in lines)
