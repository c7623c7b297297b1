"""Where pipelines go, and what a node must have."""

from contextlib import closing

import pytest

from stepline.cluster.actor import PipelineActor
from stepline.cluster.backend import allocate, gpus_per_pipeline
from stepline.config import Config
from stepline.errors import SetupError
from stepline.runtime.model_files import ModelFiles
from stepline.supervisor.placement import CORES_VARIABLE, usable_cores


def nodes(**resources):
    return [{"NodeID": name, "NodeManagerAddress": name, "Resources": each} for name, each in resources.items()]


def config(*devices, **settings):
    return Config(stages=[{"model": "models.py:Model", "device": device} for device in devices], **settings)


CPUS = nodes(head={}, small={"CPU": 4.0})
MIXED = CPUS + nodes(one={"CPU": 8.0, "GPU": 1.0}, five={"CPU": 20.0, "GPU": 5.0})


@pytest.mark.parametrize(
    ("devices", "cluster", "expected"),
    [
        (["auto", "auto"], CPUS, [("small", 4, 0)]),
        (["cpu", "cpu"], MIXED, [("small", 4, 0), ("one", 8, 0), ("five", 20, 0)]),
        (["cpu", "auto"], MIXED, [("one", 8, 1), *[("five", 4, 1)] * 5]),
        (["cuda", "cuda:1"], MIXED, [("five", 10, 2)] * 2),
        (["cuda:0"], CPUS, []),
    ],
)
def test_a_pipeline_gets_the_gpus_that_its_stages_name(devices, cluster, expected):
    found = allocate(cluster, gpus_per_pipeline(config(*devices), cluster))
    assert [(allocation.node, allocation.cores, allocation.gpus) for allocation in found] == expected
    assert len(set(found)) == len(found)


def test_a_uuid_is_refused():
    with pytest.raises(SetupError, match="instead of a UUID"):
        gpus_per_pipeline(config("GPU-12ab"), MIXED)


@pytest.mark.parametrize(("content", "problem"), [("# older", "models.py has changed"), (None, "models.py is gone")])
def test_a_node_with_other_files_takes_no_work(tmp_path, monkeypatch, content, problem):
    monkeypatch.setenv(CORES_VARIABLE, "99")
    (model := tmp_path / "models.py").write_text("# newer")
    job = config("cpu", folder=tmp_path)
    (files := ModelFiles(str(tmp_path))).add_named(job)
    _ = model.unlink() if content is None else model.write_text(content)
    reply = PipelineActor(job, 1, files).start([])
    assert (reply.most_running, reply.failure.startswith(problem), usable_cores()) == (0, True, 1)


def test_the_job_compares_what_a_node_read_with_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv(CORES_VARIABLE, "99")
    (tmp_path / "models.py").write_text("import helper\ndef Model(): return lambda x: x")
    (helper := tmp_path / "helper.py").write_text("# the node's")
    job = Config(stages=[{"model": "models.py:Model", "device": "cpu", "takes": "int64"}], folder=tmp_path)
    with closing(PipelineActor(job, 1, ModelFiles(str(tmp_path)))) as actor:
        reply = actor.start([])
    assert (reply.failure, ModelFiles(str(tmp_path)).apply(reply.file_events)) == (None, {})
    helper.write_text("# the job's")
    assert ModelFiles(str(tmp_path)).apply(reply.file_events) == {"helper.py": "helper.py differs"}
