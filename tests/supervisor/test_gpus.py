"""The real supervisor and workers, on machines that a mock driver makes up."""

import signal
from contextlib import closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
import zoo
from plain import assert_matches, stages, tokens

from stepline import Pipeline, SetupError, Stage
from stepline.config import Config
from stepline.errors import Interrupted
from stepline.supervisor import gpus, mps, startup
from stepline.supervisor.supervisor import Supervisor

A, B, C = (f"GPU-{letter * 8}-0000-4000-8000-{letter * 12}" for letter in "abc")
M, N = (f"MIG-{letter * 8}-0000-5000-8000-{letter * 12}" for letter in "de")


def hashes(*settings):
    return [(zoo.Hash(), each) for each in settings]


def assert_runs_right(pipe, models):
    sequences = [tokens(5 + 3 * seed, seed) for seed in range(20)]
    for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
        assert_matches(output, models, sequence)


@contextmanager
def running(models, **settings):
    with Pipeline(stages(models, "auto", slots=4, chunk=4, fuse="off"), **settings) as pipe:
        assert_runs_right(pipe, models)
        yield pipe


def report_of(models, **settings):
    with running(models, **settings) as pipe:
        return pipe.report()


def site_of(notes, device="auto", fork_server=None, **settings):
    """The placement of two stages, without starting their workers."""
    config = Config(stages=[Stage("m.py:M", device=device).settings] * 2, **settings)
    with closing(Supervisor(config, notes.append, [], lambda: None)) as supervisor:
        return supervisor._survey(fork_server, None)


def devices(site):
    return [replica.device for stage in site.stages for replica in stage.replicas]


@pytest.mark.parametrize(
    ("variable", "seen"), [(None, [A, B, C]), ("2,0", [C, A]), (B[:9], [B]), ("1,7,0", [B]), ("", []), ("-1", [])]
)
def test_gpus_are_named_by_uuid_in_the_order_of_their_ordinals(machine, variable, seen):
    machine.has([A, B, C])
    assert list(gpus.survey({} if variable is None else {gpus.VISIBLE: variable}).gpus) == seen


@pytest.mark.parametrize(("status", "variable"), [(100, None), (34, None), (803, "")])
def test_a_driver_without_a_device_means_the_cpu(machine, monkeypatch, status, variable):
    machine.has([A], init=status)
    if variable is not None:
        monkeypatch.setenv(gpus.VISIBLE, variable)
    assert (devices(site_of(notes := [])), notes) == (["cpu", "cpu"], [])


def test_a_selection_of_no_gpu_is_reported(machine, monkeypatch):
    machine.has([A])
    monkeypatch.setenv(gpus.VISIBLE, "3")
    assert devices(site_of(notes := [])) == ["cpu", "cpu"]
    assert notes == ["CUDA_VISIBLE_DEVICES=3 selects no GPU here, so only the CPU is used"]


@pytest.mark.parametrize(
    ("init", "cause"),
    [(803, r"failed \(cuInit: system has unsupported"), (999, r"failed \(cuInit: error 999\)"), ("hangs", "did not")],
)
@pytest.mark.own_processes
def test_a_driver_that_fails_or_hangs_is_an_error_whose_way_out_works(machine, monkeypatch, init, cause):
    machine.has([A], init=init)
    if init == "hangs":
        monkeypatch.setattr(gpus, "_TIMEOUT_SECONDS", 0.5)
    before = set(psutil.Process().children())
    with pytest.raises(SetupError, match=f"^the NVIDIA driver {cause}.*device: cpu$"):
        Pipeline(stages(hashes({}), "auto")).__enter__()
    assert set(psutil.Process().children()) <= before
    assert devices(site_of([], "cpu")) == ["cpu", "cpu"]


def test_the_wait_for_a_hanging_driver_can_be_interrupted(machine):
    def interrupt():
        raise Interrupted

    machine.has([A], init="hangs")
    with pytest.raises(Interrupted):
        gpus.survey({}, interrupt)


@pytest.mark.parametrize("version", [13000, 12020])
@pytest.mark.own_processes
def test_mps_works_on_a_gpu_other_than_the_first_and_outlasts_a_warning(machine, monkeypatch, version):
    machine.has([A, B], version=version)
    monkeypatch.setenv(gpus.VISIBLE, "1")
    before = set(psutil.Process().children(recursive=True))
    with running(models := hashes({}, {})) as pipe:
        started = set(psutil.Process().children(recursive=True)) - before
        for process in started:
            for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
                process.send_signal(number)
        assert_runs_right(pipe, models)
        # The fork server, the daemon and two workers.
        assert [process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in started] == [True] * 4
        assert (pipe.report().mps, pipe.report().restarts) == ("private", 0)
    assert machine.loads() == [(B, True)] * 2 and machine.copies() == {(B, B), (B, "host")}
    assert not any(process.is_running() for process in started)


def test_a_daemon_whose_server_fails_is_done_without(machine, caplog):
    machine.has([A], mps_server_starts=False)
    assert report_of(hashes({}, {})).mps == "unavailable"
    assert machine.loads() == [(A, False)] * 2 and "MPS is not available" in caplog.text


def test_an_old_driver_finds_a_running_daemon_and_its_gpus_unless_mps_is_off(machine, monkeypatch, tmp_path):
    machine.has([A, B], version=12020)
    assert gpus.survey({})[:2] == ([A, B], False)
    daemon = mps.Daemon(tmp_path, {gpus.VISIBLE: "1"})
    try:
        monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path / "mps"))
        assert gpus.survey({})[:2] == ([B], True)
        assert devices(site_of([], fork_server=SimpleNamespace(folder=tmp_path / "private"), mps="off")) == [A, B]
    finally:
        daemon.stop()


def on_its_card(name, card):
    def build():
        assert torch.cuda.card_of(name) == torch.cuda.card_of("cuda") == card
        return zoo.Hash()

    return build


def test_a_model_s_own_device_is_its_worker_s_card_and_rows_cross_as_peer_copies(machine, monkeypatch):
    machine.has([A, B, C])
    monkeypatch.setenv(gpus.VISIBLE, "2,0,1")
    # The daemon is needed for C, and must also show the other two. `auto` takes B, which becomes its cuda:0.
    named = [("cuda:1", "cuda:1", A), ("cuda:0", "cuda:0", C), ("cuda", "cuda:0", C), ("auto", "cuda:0", B)]
    models = [(on_its_card(name, card), {"device": device}) for device, name, card in named]
    with Pipeline(stages(models, slots=4, chunk=4, fuse="off")) as pipe:
        assert_runs_right(pipe, hashes({}, {}, {}, {}))
        assert_matches(torch.cat(list(pipe.stream(iter(tokens(30).tolist())))), hashes({}, {}, {}, {}), tokens(30))
        assert [stage.devices for stage in pipe.report().stages] == [["cuda:1"], ["cuda:0"], ["cuda:0"], ["cuda:2"]]
    assert machine.loads() == [(A, True), (B, True), (C, True), (C, True)]
    assert machine.copies() == {(A, C), (C, C), (C, B), (B, "host")}


def test_replicas_on_two_gpus_copy_nothing_across(machine):
    machine.has([A, B])
    report_of(hashes({"replicas": 2}, {"replicas": 2}), placement="streams")
    assert machine.copies() == {(A, A), (B, B), (A, "host"), (B, "host")}


@pytest.mark.parametrize(("pair", "peer_access"), [([A, B], False), ([M, N], True)], ids=["geforce", "mig"])
def test_without_peer_access_rows_go_through_the_host_and_models_load_once(machine, pair, peer_access):
    machine.has(pair, peer_access=peer_access)
    report_of(hashes({}, {}))
    assert machine.loads() == [(gpu, False) for gpu in pair]
    assert machine.copies() == {(gpu, "host") for gpu in pair}


def test_an_old_driver_shows_one_mig_instance(machine):
    machine.has([M, N], version=12020)
    assert devices(site_of([])) == [M, M]


def test_peer_copies_can_be_turned_off(machine):
    machine.has([A, B])
    assert site_of([]).peer_copies() == {(A, B)}
    site = site_of([], peer_copies="off")
    assert not site.on_gpu(*(stage.replicas[0] for stage in site.stages))


@pytest.mark.parametrize(
    ("fault", "good_copies", "cause"),
    [
        ("corrupts", 0, "a test pattern did not arrive intact"),
        ("raises", 0, "unspecified launch failure"),
        ("hangs", 0, "did not answer within 2 s"),
        ("raises", 3, "unspecified launch failure"),
    ],
)
def test_a_broken_peer_copy_falls_back_to_pinned_memory(machine, monkeypatch, caplog, fault, good_copies, cause):
    machine.has([A, B], peer_fault=fault, good_peer_copies=good_copies)
    if fault == "hangs":
        monkeypatch.setattr(startup, "_PEER_LINK_SECONDS", 2)
    assert report_of(hashes({}, {})).restarts == bool(good_copies)
    assert machine.copies() == {(A, B), (A, "host"), (B, "host")}
    assert any("through pinned memory" in note and cause in note for note in caplog.messages)
