import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from stepline.supervisor import private_folder

MAKE = "from stepline.supervisor.private_folder import make; print(make())"


def test_only_a_folder_whose_keeper_is_gone_is_removed(monkeypatch):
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
