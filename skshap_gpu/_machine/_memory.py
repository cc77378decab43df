"""Whether a result will fit in the memory that this process may use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from skshap_gpu._machine._spare import drop_spare

_ALWAYS_FITS = 2**28  # bytes; asking the system would take longer than a small call does
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Where each version of cgroups keeps its figures. A key is a controller as /proc/self/cgroup names
# it, which is "" in version 2. A value has the folder, the file with the limit, and the entries of
# memory.stat that count memory which the kernel cannot reclaim.
_LAYOUTS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def lacks_memory(size: float) -> str | None:
    """Returns None if ``size`` more bytes fit, or else a clause that says how much is left."""
    if size <= _ALWAYS_FITS or size <= _available_bytes():
        return None
    drop_spare()  # which a control group counts as in use
    if size > (available := _available_bytes()):
        return f"only {available / 1e9:,.1f} GB of memory is available"
    return None


def _available_bytes() -> int:
    import psutil

    available = int(psutil.virtual_memory().available)
    # A container, a Slurm job or a systemd unit is killed at its own limit, or at a parent's.
    for limit, used in _limits_of_groups():
        # Pages of mapped files ("shared") are resident, but the kernel drops them to make room.
        memory = psutil.Process().memory_info()
        available = min(available, max(0, limit - max(used, memory.rss - memory.shared)))
    return available


def _limits_of_groups() -> Iterator[tuple[int, int]]:
    """Yields the limit of each control group around this process, and the bytes in use there."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        for controller in _LAYOUTS.keys() & controllers.split(","):
            folder, limit_file, held = _LAYOUTS[controller]
            innermost = Path(path.lstrip("/"))
            for group in (_GROUPS / folder / each for each in (innermost, *innermost.parents)):
                # A container sees only some of the groups, and "max" stands for no limit.
                with suppress(OSError, ValueError):
                    yield int((group / limit_file).read_text()), _held_bytes(group, held)


def _held_bytes(group: Path, entries: tuple[str, ...]) -> int:
    path = group / "memory.stat"
    lines = map(str.split, path.read_text().splitlines() if path.exists() else [])
    return sum(int(size) for name, size in lines if name in entries)
