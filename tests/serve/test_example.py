"""The example that docs/serving.md opens with, on a free port."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from serve_client import Served, ask

from stepline.tools.init import FOLDER

openai = pytest.importorskip("openai")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_client_streams_what_curl_gets_from_a_chain_of_ones_own_models(tmp_path, capsys):
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    shutil.copytree(FOLDER / re.search(r"--template (\w+)", page)[1], tmp_path, dirs_exist_ok=True)
    with Served(tmp_path, YAML(typ="safe").load(tmp_path / "job.yaml"), "--http-processes=2") as server:
        server.wait_for("Ready")
        status, record = ask(server, "/run", shlex.split(re.search("^curl .*", page, re.M)[0])[-1])
        exec(re.search("```python\n(.*?)```", page, re.S)[1].replace("http://localhost:8000", server.url), names := {})
        assert (status, capsys.readouterr().out) == (200, record["output"]) and "March" in record["output"]

        complete = partial(names["client"].completions.create, model="any", prompt="1987-03-21", temperature=0)
        assert complete(stop="March").choices[0].text == record["output"].partition("March")[0]
        with pytest.raises(openai.BadRequestError, match="cannot take a request's own temperature"):
            complete(temperature=1)
        assert complete(max_tokens=5).choices[0].text == record["output"][:5]
