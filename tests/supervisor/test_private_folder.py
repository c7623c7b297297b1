import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from stepline import SetupError
from stepline.ipc.sockets import Sockets
from stepline.supervisor import private_folder
from stepline.supervisor.workers import WorkerGroup

MAKE = "from stepline.supervisor.private_folder import make; print(make())"


def test_only_a_folder_whose_fork_server_is_gone_is_removed(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        monkeypatch.setenv("TMPDIR", parent)
        monkeypatch.setattr(tempfile, "tempdir", parent)
        (users_own := Path(parent, "stepline-notes")).mkdir()
        in_use = private_folder.make()
        abandoned = Path(subprocess.check_output([sys.executable, "-c", MAKE], text=True).strip())
        assert abandoned.is_dir()
        newest = private_folder.make()
        assert set(Path(parent).iterdir()) == {users_own, in_use, newest}
        assert stat.S_IMODE(newest.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("name", "is_used"), [("é", True), ("x" * 60, False), ("数" * 20, False), (os.fsdecode(b"\xff"), False)], ids=ascii
)
def test_any_tmpdir_gives_a_folder_that_holds_sockets(monkeypatch, name, is_used):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        (parent := Path(short, name)).mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(parent))
        folder = private_folder.make()
        Sockets(folder, "s100r63-pulse").close()
        assert list(parent.iterdir()) == [folder] * is_used
        shutil.rmtree(folder)


def test_no_place_for_sockets_is_an_error_that_names_tmpdir(monkeypatch):
    monkeypatch.setattr(private_folder, "_LONGEST_NAME", 200)
    with pytest.raises(SetupError, match="set TMPDIR to a short path"):
        private_folder.make()


def test_without_flock_a_folder_in_use_is_kept_and_workers_can_still_take_turns(monkeypatch):
    def flock(file, how, real=fcntl.flock):
        if str(Path(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}").readlink()).startswith(parent):
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(file, how)

    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        monkeypatch.setattr(tempfile, "tempdir", parent)
        monkeypatch.setattr(fcntl, "flock", flock)
        folders = {private_folder.make(), private_folder.make()}
        assert set(Path(parent).iterdir()) == folders
        workers = WorkerGroup(SimpleNamespace(is_alive=False), folders.pop() / "0", (), lambda: None)
        with closing(workers), workers.turns.open("a") as mine, workers.turns.open() as theirs:
            fcntl.flock(mine, fcntl.LOCK_EX)
            with pytest.raises(BlockingIOError):
                fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
