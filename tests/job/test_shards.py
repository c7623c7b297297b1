import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stepline.config import load_config
from stepline.console import Console
from stepline.job import Job, Shard
from stepline.runtime import Runtime
from stepline.signals import Signals

CONFIG = """
input: data
output: out.parquet
columns: [size]
stages:
  - {name: words, model: builtins:len, per: value, split: lines}
  - {model: models.py:scaled, per: value, reads: [words, size], save: "data/saved/{id}.npy"}
"""


def test_shards_of_a_graph_over_a_folder_join_into_the_whole_job(tmp_path):
    (tmp_path / "job.yaml").write_text(CONFIG)
    (tmp_path / "models.py").write_text("def scaled(got):\n    return [n // got['size'] for n in got['words']]")
    (data := tmp_path / "data").mkdir()
    pq.write_table(pa.table({"input": ["ab\nc", "d", "efgh"], "size": [1, 0, 2]}), data / "a.parquet")
    (data / "b.jsonl").write_text("no JSON\n" + '{"id": "x", "input": "abc", "size": 3}\n')
    config, tables = load_config(tmp_path / "job.yaml"), []
    for shard in (Shard(0, 2), Shard(1, 2)):
        job = Job(config, Console(), Signals(), shard)
        tables.append(pq.read_table(job.run(lambda files: Runtime(config, print, job_files=files)).output))
    rows = pa.concat_tables(tables, promote_options="permissive").take([0, 3, 1, 4, 2]).to_pylist()
    assert [row["id"] for row in rows] == ["a.parquet#0", "a.parquet#1", "a.parquet#2", "b.jsonl#0", "x"]
    assert [row["size"] for row in rows] == [1, 0, 2, None, 3]
    values = [row["output"] and np.load(tmp_path / row["output"]).tolist() for row in rows]
    assert (values, len(list((data / "saved").iterdir()))) == ([[2, 1], None, [2], None, [1]], 3)
