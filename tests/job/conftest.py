import os

import pytest
from job_project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


class Disk:
    """Stands in for `os.fsync`, and crashes the job once `syncs_left` calls have passed. With -1 it never does."""

    class Crash(BaseException):
        pass

    syncs_left = -1

    def fsync(self, fd):
        self.syncs_left -= 1
        if self.syncs_left == -1:
            raise self.Crash


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", (disk := Disk()).fsync)
    return disk
