"""The limits that a container or a scheduler sets through control groups, of version 1 or 2.

/proc/meminfo and the CPU count describe the whole machine. A limit may lie on this process's own group or on any group
above it: Slurm, for one, limits the job and runs each task three levels below. The supervisor imports this, so it
needs no torch.
"""

import math
import re
from pathlib import Path

_PROC = Path("/proc")


def cpu_quota() -> float:
    """The cores' worth of time that this process may use, or infinity."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # No limit is "max" in version 2, and -1 in version 1.
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def memory_left() -> float:
    """The bytes left under the tightest limit, or infinity. Cached files do not count as used, since they give way."""
    left = [math.inf]
    for group in _groups("memory"):
        stat = _counters(group / "memory.stat")
        used = stat.get("total_rss", stat.get("anon", 0)) + stat.get("total_shmem", stat.get("shmem", 0))
        # Past memory.high a process is not killed, but it is slowed to a crawl.
        limits = [word for name in ("max", "high", "limit_in_bytes") for word in _words(group / f"memory.{name}")]
        left += [int(limit) - used for limit in limits if limit.isdigit()]
        # Version 1 also tells of limits above the groups that a container can see.
        left.append(stat.get("hierarchical_memory_limit", math.inf) - used)
    return max(0, min(left))


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory: in this process's group, or else on the machine."""
    files = [group / name for group in _groups("memory") for name in ("memory.events", "memory.oom_control")]
    return next((found["oom_kill"] for found in map(_counters, [*files, _PROC / "vmstat"]) if "oom_kill" in found), 0)


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of the groups above it, nearest first."""
    paths: dict[str, Path] = {}
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))  # Version 2 has one line, which names none.
    is_v1 = controller in paths
    own = paths.get(controller if is_v1 else "")
    for line in _text(_PROC / "self/mountinfo").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        holds_it = (kind == "cgroup" and controller in options.split(",")) if is_v1 else kind == "cgroup2"
        # A container may have only its own part of the tree mounted.
        if holds_it and own and own.is_relative_to(root):
            inside = own.relative_to(root)
            return [mount_point / each for each in (inside, *inside.parents)]
    return []


def _counters(file: Path) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"^(\w+) (\d+)$", _text(file), re.MULTILINE)}


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    """Empty if the file cannot be read. Which ones exist depends on the version and on the enabled controllers."""
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
