"""Reads an input file as a job would, for the tests of the file formats."""

import numpy as np

from stepline.config import Config
from stepline.formats import InputFiles

STAGE = {"model": "m.py:M", "context": {"speaker": "float32[2]"}, "generate": {"max_steps": 9}}


def config_for(path, **fields):
    return Config.model_validate({"input": path, "stages": [STAGE], "fields": fields})


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, np.ndarray):
        return [plain(each) for each in value] if value.dtype == object else value.tolist()
    return value


def read(path, **fields):
    """`(id, input)`, with the fields if there are any; or `(id, error)`."""
    source, rows = InputFiles(config_for(path, **fields)), []
    for row, entry in enumerate(source.entries()):
        parsed = source.parse(row, entry)
        if parsed.error is None:
            rows.append((parsed.id, plain(parsed.input), *([plain(parsed.fields)] if parsed.fields else [])))
        else:
            rows.append((parsed.id, parsed.error))
    assert source.count() == len(rows)
    return rows
