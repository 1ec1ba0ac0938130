"""The sandbox's limits on memory, processes and files.

The kernel's resource limits act at once, but on each process alone, and its limit on processes spares root.
Control groups would do better, but an ordinary user or a container seldom has one. So the totals are polled.
"""

import os
import re
import resource
import shutil
from pathlib import Path

MAX_TASKS = 512  # processes and threads
MAX_FILE_BYTES = 2**32
TEMPORARY_FOLDERS = ("/tmp", "/dev/shm")  # they are in memory
POLL_S = 0.1
_USAGE = re.compile(rb"^(RssAnon|RssShmem|Pss_Anon|Pss_Shmem|Threads):\s+(\d+)", re.MULTILINE)


def limit_command(memory_bytes: int) -> list[str]:
    """Goes before a command. It limits data, not addresses, of which Node.js and Java reserve far more."""
    limits = {"data": memory_bytes, "fsize": MAX_FILE_BYTES, "core": 0}
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 14):
        limits["nproc"] = MAX_TASKS  # an older kernel would count the user's processes outside too
    options = []
    for name, wanted in limits.items():
        _, most = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
        options.append(f"--{name}={wanted if most == resource.RLIM_INFINITY else min(wanted, most)}")
    return [shutil.which("prlimit", path=os.defpath) or "prlimit", *options, "--"]


def find_excess(init_pid: int, memory_bytes: int, exact: bool) -> str | None:
    """Which limit the sandbox whose first process this is has passed, if any.

    Without `exact` it is much quicker, and counts a page again for each process that shares it.
    """
    root = Path(f"/proc/{init_pid}/root")
    try:
        if (root / "proc").stat().st_dev == Path("/proc").stat().st_dev:
            return None  # it still has this machine's root
        pids = [entry for entry in (root / "proc").iterdir() if entry.name.isdecimal()]
        disks = [os.statvfs(f"{root}{folder}") for folder in TEMPORARY_FOLDERS]
    except OSError:  # it is starting, or has ended
        return None
    own_kib, shared_kib, tasks = 0, 0, len(pids)
    for pid in pids if tasks <= MAX_TASKS else []:
        usage = _read_usage(pid / "status") | (_read_usage(pid / "smaps_rollup") if exact else {})
        own_kib += usage.get(b"Pss_Anon", usage.get(b"RssAnon", 0))
        shared_kib += usage.get(b"Pss_Shmem", usage.get(b"RssShmem", 0))
        tasks += usage.get(b"Threads", 1) - 1
    in_files = sum((disk.f_blocks - disk.f_bfree) * disk.f_frsize for disk in disks)
    used = 1024 * own_kib + max(1024 * shared_kib, in_files)  # a file that is mapped is in both
    if tasks > MAX_TASKS:
        return f"it had more than {MAX_TASKS} processes and threads"
    if used > memory_bytes:
        return f"it used more than {memory_bytes / 2**30:.3g} GiB of memory (workspace.memory_gib)"
    return None


def _read_usage(file: Path) -> dict[bytes, int]:
    try:
        return {name: int(value) for name, value in _USAGE.findall(file.read_bytes())}
    except OSError:  # the process has ended
        return {}
