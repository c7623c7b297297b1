"""A server from its start to its end."""

import signal
import socket
import subprocess
import sys

import aiohttp
import psutil
import pytest
from serve_client import (
    CHAIN,
    MODELS,
    SCRIPTS,
    Served,
    answer,
    ask,
    expected_output,
    metric,
    say,
    send,
    steps_of,
    wait_until,
    workers_of,
)

from stepline.errors import SetupError
from stepline.serve.access import Access


def becomes(server, status):
    return wait_until(lambda: ask(server, "/health") == (200 if status == "ready" else 503, {"status": status}), 60)


def test_it_starts_survives_its_workers_and_drains(tmp_path):
    loading, steps = tmp_path / "hold-loading", tmp_path / "hold-steps"
    record, expected = {"id": 1, "input": [4] * 30}, (200, {"id": 1, "output": expected_output([4] * 30)})
    loading.touch()
    with Served(tmp_path, CHAIN, "--http-processes=3") as server:
        assert ask(server, "/health") == (503, {"status": "starting"})
        assert ask(server, "/run", record)[0] == 503
        assert metric(server, 'status{status="starting"}') == 1
        loading.unlink()
        assert becomes(server, "ready")

        steps.touch()
        loading.touch()
        before = send(server, "/run", record)
        assert wait_until(lambda: metric(server, "open_requests") == 1, 30)
        workers_of(server.process)[0].kill()
        assert becomes(server, "recovering")
        during = send(server, "/run", record)
        assert wait_until(lambda: metric(server, "open_requests") == 2, 30)
        steps.unlink()
        loading.unlink()
        assert answer(before) == answer(during) == expected
        assert metric(server, "restarts_total") == 1

        status, failure = ask(server, "/run", {"input": [3000]})
        assert (status, "twice, while this query ran alone" in failure["error"]) == (500, True)
        assert becomes(server, "ready")

        steps.touch()
        last = send(server, "/run", record)
        assert wait_until(lambda: metric(server, "open_requests") == 1, 30)
        family = server.process.children(recursive=True)
        for process in (server.process, *family):
            process.terminate()
        assert becomes(server, "draining")
        assert ask(server, "/run", record)[0] == 503
        steps.unlink()
        assert answer(last) == expected
        assert server.process.wait(60) == 128 + signal.SIGTERM
        assert not psutil.wait_procs(family, 10)[1]
        assert "Traceback" not in server.log


def test_a_token_guards_a_text_model_until_its_workers_cannot_be_replaced(tmp_path):
    (model := tmp_path / "models.py").write_text(MODELS.read_text())
    stage = {"model": "models.py:Shift", "device": "cpu", "context": {"by": "int64"}}
    bearer = {"Authorization": "Bearer sesame"}
    with Served(tmp_path, {"fields": {"input": "text"}, "stages": [stage]}, token="sesame") as server:
        assert becomes(server, "ready")
        record = {"text": "abc", "by": 1}
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer é"}):
            assert ask(server, "/run", record, **headers)[0] == ask(server, "/metrics", **headers)[0] == 401
        with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
            say(server)
        assert ask(server, "/run", record, Origin="https://site.example", **bearer)[0] == 403

        # Nothing declares the input's type, and a bad first query must not settle it.
        assert ask(server, "/run", {"text": 5, "by": 1}, **bearer)[0] == 422
        assert ask(server, "/run", record, Host="proxy.example", **bearer) == (200, {"id": 1, "output": "bcd"})
        assert ask(server, "/stream", record, **bearer)[1][-1] == {"id": 2, "output": "bcd", "done": True}
        assert steps_of(say(server, record, {"text": "x", "end": True}, **bearer)) == list(b"bcdy")
        for body in ({"text": "abc"}, b'{"by": 1, "text": %b}' % (b"[" * 1000 + b"]" * 1000)):
            assert ask(server, "/run", body, **bearer)[0] == 422

        model.unlink()
        workers_of(server.process)[0].kill()
        assert server.process.wait(60) == 1
        assert "the workers could not be replaced" in server.log


def test_a_signal_stops_a_server_that_is_still_loading(tmp_path):
    (tmp_path / "hold-loading").touch()
    with Served(tmp_path, CHAIN) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 128 + signal.SIGINT


def test_a_model_that_does_not_load_exits_2(tmp_path):
    with Served(tmp_path, {"stages": [{"model": "absent.py:Model"}]}) as server:
        assert (server.process.wait(60), "absent.py" in server.log) == (2, True)


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(RuntimeError, match="choose another --host"):
        Served(tmp_path, CHAIN, f"--port={taken.getsockname()[1]}")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "site.example"])
@pytest.mark.parametrize("token", ["", " "])
def test_any_address_but_loopback_needs_a_token(host, token):
    with pytest.raises(SetupError, match="STEPLINE_TOKEN"):
        Access(host, token)


@pytest.mark.parametrize(
    ("module", "command", "extra"), [("aiohttp", ["serve"], "serve"), ("ray", ["run", "--ray=local"], "ray")]
)
def test_a_missing_extra_names_its_install_command(tmp_path, module, command, extra):
    (tmp_path / "job.yaml").write_text("{input: job.txt, output: out.jsonl, stages: [model: a.py:A]}")
    (tmp_path / "job.txt").write_text("1")
    program = f"import sys; sys.modules['{module}'] = None; from stepline.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, *command, "job.yaml"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, f"pip install '.[{extra}]'" in done.stderr) == (2, True), done.stderr


def test_a_short_soak_gives_only_right_answers():
    done = subprocess.run(
        [sys.executable, SCRIPTS / "soak_serve.py", "--clients=24", "--seconds=3", "--growth=1"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
