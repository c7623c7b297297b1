"""The limits of containers and schedulers, read from made-up /proc and cgroup files."""

import math
import os
import signal
import time
from pathlib import Path

import pytest
import zoo
from plain import assert_matches, tokens

from stepline import Pipeline, QueryError, Stage
from stepline.supervisor.placement import usable_cores
from stepline.workers import cgroups
from stepline.workers.cuda.device import Cpu

V2_MOUNT = "30 24 0:26 / {}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
SLURM_V2 = {
    "self/cgroup": "0::/slurm/job_7/step_0/user/task_0\n",
    "self/mountinfo": "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + V2_MOUNT,
    "v2/slurm/memory.max": "9000",
    "v2/slurm/memory.stat": "anon 5000\nshmem 0",
    "v2/slurm/job_7/cpu.max": "50000 100000",
    "v2/slurm/job_7/memory.max": "1000",
    "v2/slurm/job_7/memory.stat": "anon 300\nfile 650\nshmem 100",
    "v2/slurm/job_7/memory.events": "oom 9\noom_kill 5",
    "v2/slurm/job_7/step_0/user/task_0/cpu.max": "max 100000",
    "v2/slurm/job_7/step_0/user/task_0/memory.max": "max",
    "v2/slurm/job_7/step_0/user/task_0/memory.events": "oom 0\noom_kill 2",
    "v2/slurm/job_8/memory.max": "1",
}
# A container whose own part of each tree is mounted, on a host that also has an empty version 2 tree.
DOCKER_V1 = {
    "self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/ab\n3:memory:/docker/ab/inner\n0::/\n",
    "self/mountinfo": V2_MOUNT
    + "31 24 0:27 / {}/cpuset ro - cgroup cgroup rw,cpuset\n"
    + "32 24 0:28 /docker/ab {}/cpu ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
    + "33 24 0:29 /docker/ab {}/memory ro - cgroup cgroup rw,memory\n",
    "cpu/cpu.cfs_quota_us": "250000",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "2000",
    "memory/memory.stat": "rss 1\nshmem 1\ntotal_rss 500\ntotal_shmem 200\ntotal_cache 900",
    "memory/inner/memory.limit_in_bytes": "9223372036854771712",
    "memory/inner/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.replace("{}", str(tmp_path)))

    monkeypatch.setattr(cgroups, "_PROC", tmp_path)
    return write_files


@pytest.mark.parametrize(
    ("files", "cores", "memory", "kills"),
    [
        (SLURM_V2, 0.5, 600, 2),
        (SLURM_V2 | {"v2/slurm/job_7/memory.high": "450"}, 0.5, 50, 2),
        (SLURM_V2 | {"v2/slurm/memory.max": "4000"}, 0.5, 0, 2),
        (DOCKER_V1, 2.5, 1300, 3),
        (DOCKER_V1 | {"cpu/cpu.cfs_quota_us": "-1"}, math.inf, 1300, 3),
        (DOCKER_V1 | {"memory/inner/memory.stat": "hierarchical_memory_limit 800\ntotal_rss 100"}, 2.5, 700, 3),
        ({"self/cgroup": "0::/\n", "self/mountinfo": V2_MOUNT, "v2/memory.max": "70"}, math.inf, 70, 0),
        ({"vmstat": "pgfault 88\noom_kill 4"}, math.inf, math.inf, 4),
    ],
)
def test_the_tightest_limit_of_any_enclosing_group_counts(write, files, cores, memory, kills):
    write(files)
    assert (cgroups.cpu_quota(), cgroups.memory_left(), cgroups.oom_kills()) == (cores, memory, kills)


def test_threads_and_batches_are_sized_within_the_limits(write):
    write(SLURM_V2)
    assert (usable_cores(), Cpu().free_bytes(sharers=3)) == (1, 100)


class Hungry(zoo.Slow):
    """Dies as the kernel would have it die, given more than 16 rows or the token POISON."""

    def __init__(self, counter):
        super().__init__(0.002)
        self.counter = str(counter)

    def step(self, x, state):
        if len(x) > 16 or (x == zoo.POISON).any():
            Path(self.counter).write_text(f"oom_kill {time.time_ns()}")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(x, state)


def test_a_kill_for_memory_lowers_slots_and_a_query_that_always_causes_one_fails_alone(write, tmp_path):
    write({"vmstat": "oom_kill 7"})
    sequences = [tokens(30, seed) for seed in range(80)]
    with Pipeline([Stage(Hungry(tmp_path / "vmstat"), device="cpu")]) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            assert_matches(output, [(zoo.Hash(), {})], sequence)
        assert pipe.report().stages[0].slots == 16
        with pytest.raises(QueryError, match="killed for lack of memory, twice, while this query ran alone"):
            pipe.submit([1, zoo.POISON]).result(200)
        assert_matches(pipe.submit(sequences[0]).result(200), [(zoo.Hash(), {})], sequences[0])
