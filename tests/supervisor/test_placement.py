"""Placement and two-GPU logic, with made-up GPUs."""

import pytest

from stepline import SetupError, Stage
from stepline.config import Config
from stepline.supervisor.placement import Placement, divide_cores, place, processes, shares_a_gpu

A, B = "GPU-aaaa-1", "GPU-bbbb-2"


@pytest.fixture(autouse=True)
def no_thread_limit(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def stations(gpus, *settings, placement="processes"):
    stages = [Stage(**{"model": "m.py:M", **each}).settings for each in settings]
    return place(Config(stages=stages, placement=placement), gpus)


def devices(placed):
    return [[replica.device for replica in station.replicas] for station in placed]


def test_auto_spreads_over_gpus_shares_one_or_takes_the_cpu():
    assert devices(stations([A, B], {}, {})) == [[A], [B]]
    assert devices(stations([A, B], {}, {"device": "cuda:0"}, {"replicas": 2})) == [[B], [A], [A, B]]
    assert devices(stations([A], {}, {})) == [[A], [A]]
    assert devices(stations([], {}, {})) == [["cpu"], ["cpu"]]


def test_mps_is_wanted_only_where_processes_share_a_gpu():
    assert shares_a_gpu(stations([A], {}, {}))
    assert not shares_a_gpu(stations([A, B], {}, {}))
    assert not shares_a_gpu(stations([A], {}, {}, placement="streams"))
    assert len(processes(stations([A, B], {}, {}, {}, {"device": "cpu"}, placement="streams"))) == 3


def test_a_gpu_is_named_by_number_or_uuid():
    assert devices(stations([A, B], {"device": "cuda:1"}, {"device": "GPU-AAAA"}, {"device": "cuda"})) == [
        [B],
        [A],
        [A],
    ]
    with pytest.raises(SetupError, match=rf"M: device is cuda:2, but the visible GPUs are cuda:0 \({A}\)"):
        stations([A, B], {"device": "cuda:2"})


def test_cores_are_divided_among_the_cpu_stages():
    placed = stations([A], {"device": "cpu"}, {}, {"device": "cpu"})
    assert list(divide_cores(placed, 8).values()) == [4, 1, 3]
    assert list(divide_cores(placed, 1).values()) == [1, 1, 1]


@pytest.mark.parametrize(
    ("cores", "work", "threads"),
    [(8, (3, 1), [6, 2]), (8, (1, 1.1), [4, 4]), (4, (1, 50), [1, 3]), (2, (4, 1), [1, 1]), (1, (4, 1), [1, 1])],
)
def test_cores_follow_the_work_and_every_stage_has_one(cores, work, threads):
    placed = stations([], {}, {})
    assert list(divide_cores(placed, cores, dict(zip(processes(placed), work, strict=True))).values()) == threads


@pytest.mark.parametrize(("value", "threads"), [("1", [1, 1]), ("3,2", [3, 2]), ("8", [6, 2]), ("", [6, 2])])
def test_no_process_gets_more_than_omp_num_threads(monkeypatch, value, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert list(divide_cores(stations([], {}, {}), 8, {"s0r0": 3, "s1r0": 1}).values()) == threads


def test_rings_between_gpus_move_to_the_host_once_peer_copies_fail():
    placed = stations([A, B], {}, {}, {"device": "cuda:1"}, {"device": "cpu"})
    assert devices(placed) == [[A], [A], [B], ["cpu"]]
    site, replicas = (
        Placement(placed, [A, B], False, [], frozenset({(A, B), (B, A)})),
        [station.replicas[0] for station in placed],
    )
    assert list(map(site.on_gpu, replicas, replicas[1:])) == [True, True, False]
    site.peer_access = frozenset({(B, A)})
    assert list(map(site.on_gpu, replicas, replicas[1:])) == [True, False, False]


def test_a_lone_gpu_is_named_only_in_place_of_the_user_s_own_selection(monkeypatch):
    site = Placement(stations([A], {}), [A], False, [])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert (site.visible([A]), site.visible([])) == ({}, {"CUDA_VISIBLE_DEVICES": ""})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert site.visible([A]) == {"CUDA_VISIBLE_DEVICES": A}
