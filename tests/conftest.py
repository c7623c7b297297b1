import pytest
import torch

# The plain loops are tiny, and spinning threads would take the workers' cores.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def timing_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPLINE_CACHE", str(tmp_path_factory.mktemp("timings")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
