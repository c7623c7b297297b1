import numpy as np
import pytest

from stepline.ipc import host
from stepline.ipc.ring import RingShape


@pytest.mark.parametrize("most_bytes", [7, 1000, 2**31], ids="reads of {} bytes".format)
def test_stretches_arrive_whole_however_short_the_reads(most_bytes, monkeypatch):
    preadv = host._preadv

    def cut_short(file, address, count, offset):
        vectors = np.ctypeslib.as_array((host.ctypes.c_int64 * (2 * count)).from_address(address)).reshape(-1, 2).copy()
        vectors[:, 1] = np.diff(vectors[:, 1].cumsum().clip(max=most_bytes), prepend=0)
        return preadv(file, vectors.ctypes.data, count, offset)

    monkeypatch.setattr(host, "_preadv", cut_short)
    random, reader = np.random.default_rng(0), host.HostReader(RingShape(2, 20_000, 1))
    entry = random.integers(256, size=20_000, dtype=np.uint8)
    host.HostWriter(reader.offer()).write(1, entry[:, None])
    sizes, gaps = random.integers(1, 9, 1500), random.integers(0, 3, 1500)
    starts = (sizes + gaps).cumsum() - sizes
    places = [np.zeros(size + 1, np.uint8) for size in sizes]
    reader.scatter(1, starts, sizes, np.array([place.ctypes.data for place in places]))
    for place, start, size in zip(places, starts, sizes, strict=True):
        assert place.tolist() == [*entry[start : start + size], 0]
