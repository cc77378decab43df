"""The memory guard, in control groups that are stand-ins."""

import subprocess
import sys

import pytest

from skshap_gpu._machine import _memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")
GB = 10**9

# In a process of its own, since memory that earlier tests free would count as room.
MAP_AND_COPY = """
import sys, pathlib, numpy as np, psutil
from skshap_gpu._machine import _memory

folder, size = pathlib.Path(sys.argv[1]), 2**27
_memory._GROUPS, _memory._OWN_GROUPS, _memory._ALWAYS_FITS = folder, folder / "own", 0
memory = psutil.Process().memory_info()
if not memory.shared:
    sys.exit(77)
(folder / "own").write_text("0::/")
(folder / "memory.max").write_text(str(memory.rss - memory.shared + 3 * size // 2))
mapped = np.memmap(folder / "rows", np.uint8, "w+", shape=size)
mapped[:] = 1
assert _memory.lacks_memory(size) is None
copied = np.array(mapped)
assert "GB of memory is available" in _memory.lacks_memory(size)
"""


@pytest.mark.slow
def test_a_mapped_file_takes_no_room_but_a_copy_of_it_does(tmp_path):
    ended = subprocess.run([sys.executable, "-c", MAP_AND_COPY, tmp_path], capture_output=True)
    if ended.returncode == 77:
        pytest.skip("this kernel does not tell mapped pages from others")
    assert ended.returncode == 0, ended.stderr.decode()


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/slurm/job_7/step_0/task_0",
            {
                "slurm/job_7/step_0/task_0/memory.max": "max",
                "slurm/job_7/memory.max": 101 * GB,
                "slurm/job_7/memory.stat": f"anon {100 * GB}\nfile {GB}\nshmem 0",
            },
        ),
        (
            "5:cpu,cpuacct:/\n4:memory:/system.slice/score.service\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**62,
                "memory/system.slice/score.service/memory.limit_in_bytes": 101 * GB,
                "memory/system.slice/score.service/memory.stat": f"total_rss {100 * GB}",
            },
        ),
        (  # A container sees its own group as the root.
            "4:memory:/docker/4a7f",
            {
                "memory/memory.limit_in_bytes": 101 * GB,
                "memory/memory.stat": f"total_rss {100 * GB}",
            },
        ),
    ],
)
def test_the_limit_of_any_enclosing_group_counts(own, files, tmp_path, monkeypatch):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(_memory, "_OWN_GROUPS", tmp_path / "own")
    assert _memory.lacks_memory(2 * GB) == "only 1.0 GB of memory is available"
