import os
import signal
from collections import Counter
from contextlib import nullcontext
from functools import partial

import fork_servers
import pytest
import torch

from stepline import cli
from stepline.nn.feed import workers as feed_workers
from stepline.supervisor import supervisor
from stepline.supervisor.placement import CORES_VARIABLE, usable_cores
from stepline.workers.compile import step

# The plain loops are tiny, and spinning threads would take the workers' cores.
torch.set_num_threads(1)
# A script that starts the tests in the background has them ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

RUNNERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))


@pytest.fixture(scope="session", autouse=True)
def share_of_the_machine(tmp_path_factory):
    """Tests run side by side, so each takes only its share of the cores, and starts no compiler unasked."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPLINE_CACHE", str(tmp_path_factory.mktemp("timings")))
        patch.setenv(CORES_VARIABLE, str(max(2, usable_cores() // RUNNERS)))
        # Idle threads would spin on the cores that other tests need.
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        patch.setattr(step, "_SECONDS_BEFORE_COMPILING", float("inf"))
        yield


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="Run every case of the tests that are marked sweep.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("sweeps"):
        items[:] = without_later_cases(items)
    # xdist gives each runner an equal run of the tests. A slow one goes at the head of a run, or it might end last.
    slow = [item for item in items if item.get_closest_marker("slow") and can_run(item)]
    others = [item for item in items if item not in slow]
    start = 0
    for runner in range(RUNNERS):
        others[start:start] = slow[runner::RUNNERS]
        start += (len(items) - start) // (RUNNERS - runner)
    items[:] = others


def without_later_cases(items):
    seen = Counter()
    for item in items:
        if sweep := item.get_closest_marker("sweep"):
            limit = "on_a_gpu" if item.get_closest_marker("gpu") else "first"
            seen[item.function, limit] += 1
            if seen[item.function, limit] > sweep.kwargs.get(limit, len(items)):
                continue
        yield item


def can_run(item):
    return not item.get_closest_marker("gpu") or torch.cuda.is_available()


def pytest_runtest_setup(item):
    if not can_run(item):
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Pipelines in this process reuse fork servers. This is a hook, so that it covers fixtures of any scope."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("own_processes"):
            is_hf = item.get_closest_marker("hf") or item.path.is_relative_to(item.config.rootpath / "tests/hf")
            # Each process of an hf: stage would import transformers. On a GPU that may start CUDA, and break the fork.
            preloads = bool(is_hf) and not torch.cuda.is_available()
            for user in (supervisor, feed_workers):
                patch.setattr(user, "ForkServer", partial(fork_servers.borrow, with_transformers=preloads))
            patch.setattr(cli, "head_start", nullcontext)
        return (yield)


def pytest_sessionfinish():
    fork_servers.close_idle()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
