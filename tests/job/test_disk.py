import errno
import hashlib
import os
import random

import pytest

from stepline.job import disk


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name in ("_BLOCK_BYTES", "_MAX_UNWRITTEN", "_SYNC_BYTES"):
        monkeypatch.setattr(disk, name, 1000)


def test_the_file_and_its_hash_are_those_of_the_last_attempt(tmp_path):
    rng = random.Random(0)
    pieces = [rng.randbytes(rng.choice([0, 7, 999, 3000])) for _ in range(40)]

    def write(file):
        file.writelines(pieces[::-1])
        file.truncate(file.seek(0))
        for piece in pieces:
            file.write(reused := rng.choice([bytes, bytearray])(piece))
            if isinstance(reused, bytearray):
                reused[:] = bytes(len(piece))

    assert disk.write_synced(tmp_path / "file", write) == hashlib.sha256(b"".join(pieces)).hexdigest()
    assert (tmp_path / "file").read_bytes() == b"".join(pieces)


def test_a_failed_sync_is_not_passed_over(tmp_path, monkeypatch):
    def fail(fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(OSError, match="No space left"):
        disk.write_synced(tmp_path / "file", lambda file: file.write(bytes(5000)))
