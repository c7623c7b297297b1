import unicodedata
import wave

import ml_dtypes
import numpy as np
import pytest

from stepline.errors import SetupError
from stepline.runtime.save import SaveError, Saver
from stepline.workers.audio import read_audio

IDS = [
    *("a", "A", "a", 1, "1", 1.0, "", ".", "..", "../up", "/root", "a/b", "a%2Fb", "a\\b", "nul\0", "\udc80", None),
    *("x" * 300, "x" * 301, "é" * 200, "é", "e\u0301", "a.", "a ", [1, 2], {"k": "/"}, "{id}"),
]


@pytest.mark.parametrize("template", ["out/{id}.npy", "out/{id}/value.npy"])
def test_every_record_gets_its_own_file_inside_the_folder(tmp_path, template):
    saver = Saver(template, tmp_path)
    paths = [saver.write([place], query_id) for place, query_id in enumerate(IDS)]
    assert [np.load(tmp_path / path).item() for path in paths] == list(range(len(IDS)))
    assert len({unicodedata.normalize("NFC", path).casefold() for path in paths}) == len(IDS)
    assert {each for each in tmp_path.rglob("*") if each.is_file()} == {tmp_path / path for path in paths}
    assert all(path.startswith("out/") and path.count("/") == template.count("/") for path in paths)


def test_an_ordinary_id_is_the_name_and_a_later_run_replaces_its_file(tmp_path):
    for value in (1, 2):
        assert Saver("{id}.npy", tmp_path).write([value], "LJ001-0001") == "LJ001-0001.npy"
    assert Saver("{id}.npy", tmp_path).write([3], "LJ001-0001", is_shared=True) != "LJ001-0001.npy"
    assert np.load(tmp_path / "LJ001-0001.npy") == [2]


def test_wav_is_16_bit_with_the_steps_end_to_end_and_never_clips(tmp_path):
    saver, steps = Saver("{id}.wav", tmp_path, 8000), np.linspace(-1, 1, 60, dtype=np.float32).reshape(6, 10)
    with wave.open(str(tmp_path / saver.write(steps, "a"))) as file:
        assert file.getparams()[:4] == (1, 2, 8000, 60)
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav")[0], steps.ravel(), atol=2**-15)
    assert np.array_equal(read_audio(tmp_path / saver.write(3 * steps, "loud"))[0], 3 * steps.ravel())


def test_bfloat16_is_saved_as_float32(tmp_path):
    saved = np.load(tmp_path / Saver("{id}.npy", tmp_path).write(np.array([1.5], ml_dtypes.bfloat16), 0))
    assert (saved.dtype, saved.tolist()) == (np.float32, [1.5])


@pytest.mark.parametrize("value", ["text", {"a": [1.0]}, [[1.0], []], [float("nan")], [1, 2], None])
def test_a_value_that_is_not_sound_writes_nothing(tmp_path, value):
    with pytest.raises(SaveError):
        Saver("{id}.wav", tmp_path, 8000).write(value, 0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("template", "rate", "message"),
    [
        ("a.npy", None, "needs {id}"),
        ("{id}-{name}.npy", None, "no other braces"),
        ("{id}/../a.npy", None, "one file"),
        ("{id}.mp3", None, "must end in"),
        ("{id}.wav", None, "add sample_rate"),
        ("{id}.npy", 8000, "remove sample_rate"),
        ("file/{id}.npy", None, "not a folder"),
    ],
)
def test_a_bad_template_is_refused_at_start(tmp_path, template, rate, message):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=message):
        Saver(template, tmp_path, rate)
