from collections import defaultdict
from itertools import count

import pytest
import torch
from nn.taped_gpu import TapedStreams

from stepline.nn import gpu
from stepline.nn.branches import cache
from stepline.nn.shared import dispatcher


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["taped", pytest.param("cuda", marks=pytest.mark.gpu)])
def graphed(request, monkeypatch):
    """A device with graphs: a GPU, or the CPU with tapes. Timing never decides: the last candidate wins."""
    clock = count()
    monkeypatch.setattr(gpu.Streams, "seconds", lambda self, work: (work(), 4.0 ** -next(clock))[1])
    if request.param == "taped":
        streams = TapedStreams(torch.device("cpu"))
        monkeypatch.setattr(gpu, "streams_on", TapedStreams)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(cache, "_streams_on", lambda device: streams)
        monkeypatch.setattr(dispatcher, "_spare_streams", defaultdict(list))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cpu" if request.param == "taped" else "cuda"
