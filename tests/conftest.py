from collections import Counter
from contextlib import nullcontext
from functools import partial

import fork_servers
import pytest
import torch

from stepline import cli
from stepline.supervisor import supervisor

# The plain loops are tiny, and spinning threads would take the workers' cores.
torch.set_num_threads(1)

# The tests in these folders watch processes start and end, so each is treated as if marked `own_processes`.
WATCH_PROCESSES = {"nn", "supervisor"}


@pytest.fixture(scope="session", autouse=True)
def timing_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPLINE_CACHE", str(tmp_path_factory.mktemp("timings")))
        yield


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="Run every case of the tests that are marked sweep.")


def pytest_collection_modifyitems(config, items):
    """A sweep runs only its first few cases on the CPU, unless all are asked for."""
    seen, kept = Counter(), []
    for item in items:
        if (sweep := item.get_closest_marker("sweep")) and not item.get_closest_marker("gpu"):
            seen[item.function] += 1
            if seen[item.function] > sweep.kwargs["first"] and not config.getoption("sweeps"):
                continue
        kept.append(item)
    items[:] = kept


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Pipelines in this process reuse fork servers. This is a hook, so that it covers fixtures of any scope."""
    folders = item.path.relative_to(item.config.rootpath).parts
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("own_processes") or WATCH_PROCESSES.intersection(folders):
            fork_servers.close_idle()
        else:
            # Each process of an hf: stage would import transformers. On a GPU that may start CUDA, and break the fork.
            preloads = ("hf" in folders or item.get_closest_marker("hf") is not None) and not torch.cuda.is_available()
            patch.setattr(supervisor, "ForkServer", partial(fork_servers.borrow, with_transformers=preloads))
            patch.setattr(cli, "head_start", nullcontext)
        return (yield)


def pytest_sessionfinish():
    fork_servers.close_idle()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
