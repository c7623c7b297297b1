"""Folders, globs and several files as one input."""

import os

import pytest
from input_files import STAGE

from stepline.config import Config
from stepline.errors import SetupError
from stepline.formats import InputFiles
from stepline.formats.paths import find_inputs


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data [1]").mkdir()
    return folder


def config_for(folder, *inputs, output=None):
    return Config(stages=[STAGE], folder=folder).with_files(inputs, output, folder)


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"input": 1}')


@pytest.mark.parametrize(
    ("inputs", "names"),
    [
        (["talks"], ["a.WAV", "b.mp3", "day 2/c.wav"]),
        (["talks/*.mp3"], ["b.mp3"]),
        (["talks/**/*.wav"], ["day 2/c.wav"]),
        (["t*/day*"], ["talks/day 2/c.wav"]),
        (["talks/day 2/c.wav", "talks/b.mp3", "talks/b.*"], ["b.mp3", "c.wav"]),
        (["rows"], ["a.csv", "b.jsonl.gz", "x[0].parquet"]),
        (["rows/x[0].parquet"], ["x[0].parquet"]),
    ],
)
def test_files_come_once_in_sorted_order_and_are_named_from_the_fixed_part(folder, inputs, names):
    make(folder / "talks", "b.mp3", "a.WAV", "day 2/c.wav", "._a.wav", "metadata.csv", "README.md")
    make(folder / "rows", "b.jsonl.gz", "a.csv", "x[0].parquet", "README.txt", "_SUCCESS", ".cache/d.jsonl")
    (folder / "talks/loop").symlink_to(folder / "talks") if "**" not in inputs[0] else None
    os.mkfifo(folder / "rows/pipe.jsonl")
    assert [file.name for file in find_inputs(config_for(folder, *inputs))] == names


def test_a_note_names_what_is_left_out(folder):
    make(folder, "a.wav", "notes.txt", "b.xyz")
    find_inputs(config_for(folder, "."), (notes := []).append)
    assert "b.xyz and 1 more files will not be read: the job takes .wav" in notes[0]


@pytest.mark.parametrize("given", [".", "**/*.json*"])
def test_a_job_does_not_read_its_own_output(folder, given):
    make(folder, "in.jsonl", "out.jsonl.gz", "out.0-of-2.jsonl.gz", "out.jsonl.gz.job/report.json")
    assert [file.name for file in find_inputs(config_for(folder, given, output="out.jsonl.gz"))] == ["in.jsonl"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "is empty"),
        ("none", "does not exist"),
        ("*.wav", "matches no file"),
        (".", "has no file that ends in"),
        ("p.csv", "is a pipe"),
        ("a.xyz", "its name"),
    ],
)
def test_an_input_without_files_to_read_is_refused(folder, given, message):
    make(folder, "a.xyz")
    os.mkfifo(folder / "p.csv")
    with pytest.raises(SetupError, match=message):
        find_inputs(config_for(folder, given))


def test_an_audio_file_is_a_query_of_its_path(folder):
    make(folder, "talks/x/a.wav")
    (query,) = InputFiles(config_for(folder, "talks")).queries()
    assert (query.id, query.input) == ("x/a.wav", str(folder / "talks/x/a.wav"))


def test_a_damaged_file_among_others_fails_alone(folder):
    make(folder, "a.jsonl", "b.parquet", "c.jsonl.gz", "e.jsonl")
    (folder / "d.jsonl").symlink_to("gone")
    source = InputFiles(config_for(folder, "."))
    records = [source.parse(*each) for each in enumerate(source.entries())]
    assert [record.id for record in records if not record.error] == ["a.jsonl#0", "e.jsonl#0"]
    assert [record.error.split(": ")[1] for record in records if record.error] == ["b.parquet", "c.jsonl.gz", "d.jsonl"]


def test_a_job_does_not_read_what_it_saves(folder):
    make(folder, "a.wav", "speech/a.wav.wav")
    stages = [{"model": "m.py:M", "save": "speech/{id}.wav", "sample_rate": 8000}]
    assert [file.name for file in find_inputs(Config(stages=stages, folder=folder, input=folder))] == ["a.wav"]
    with pytest.raises(SetupError, match="has a name that this job writes"):
        find_inputs(Config(stages=stages, folder=folder, input=folder / "speech"))
