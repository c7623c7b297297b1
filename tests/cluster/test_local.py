"""`--ray local` refuses a Ray whose API server it cannot leave out. No Ray is started here."""

import pytest
from ray._private.node import Node

from stepline.cluster import local
from stepline.errors import SetupError


@pytest.mark.parametrize("change", ["removed", "no longer called"])
def test_a_ray_that_starts_its_api_server_in_another_way_is_refused(monkeypatch, change):
    with local.options():
        pass
    if change == "removed":
        monkeypatch.delattr(Node, "start_api_server")
    else:
        monkeypatch.setattr(Node, "start_head_processes", lambda node: node.start_dashboard())
    with pytest.raises(SetupError, match="cannot be kept from querying"), local.options():
        pass
