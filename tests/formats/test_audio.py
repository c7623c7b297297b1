import io
import sys

import numpy as np
import pytest
from audio_files import CODECS, tone, write_audio

from stepline.workers import audio
from stepline.workers.audio import AudioError, read_audio, resample


@pytest.mark.parametrize("ending", CODECS)
def test_each_format_gives_the_mean_of_its_channels(tmp_path, ending):
    path = write_audio(tmp_path / f"a.{ending}", tone(440), tone(660))
    samples, rate = read_audio(path)
    assert (rate, samples.dtype, samples.ndim) == (48000, np.float32, 1)
    assert 48000 <= len(samples) <= 48000 + 1024  # AAC fills its last frame.
    error = np.abs(samples[:48000] - (tone(440) + tone(660)) / 2).mean()
    assert error < (1e-4 if ending in ("wav", "flac") else 0.03)
    assert np.array_equal(read_audio(io.BytesIO(path.read_bytes()))[0], samples)


@pytest.mark.parametrize("ending", CODECS)
@pytest.mark.parametrize("content", [b"", b"not sound " * 99, b"ffconcat version 1.0\nfile good.wav\n"])
def test_a_file_that_is_not_audio_is_refused_by_name(tmp_path, ending, content):
    write_audio(tmp_path / "good.wav", tone(seconds=0.01))
    (path := tmp_path / f"bad.{ending}").write_bytes(content)
    with pytest.raises(AudioError, match=f"cannot read .*bad.{ending} as audio"):
        read_audio(path)


@pytest.mark.parametrize("ending", ["flac", "m4a", "wav"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, ending):
    data = (path := write_audio(tmp_path / f"a.{ending}", tone())).read_bytes()
    path.write_bytes(data[: len(data) * 3 // 4])
    with pytest.raises(AudioError):
        read_audio(path)


def test_a_wav_file_from_a_pipe_states_no_length_and_is_read_whole(tmp_path):
    data = bytearray(write_audio(tmp_path / "a.wav", tone()).read_bytes())
    size = data.index(b"data") + 4
    data[4:8] = data[size : size + 4] = b"\xff" * 4
    assert len(read_audio(io.BytesIO(data))[0]) == 48000


def test_a_missing_or_endless_file_is_refused(tmp_path, monkeypatch):
    with pytest.raises(AudioError, match="No such file"):
        read_audio(tmp_path / "none.wav")
    monkeypatch.setattr(audio, "MAX_SAMPLES", 10_000)
    with pytest.raises(AudioError, match="over 10,000 samples"):
        read_audio(write_audio(tmp_path / "a.flac", tone()))


def test_resampling_keeps_a_tone_and_drops_what_the_new_rate_cannot_hold():
    samples = resample(tone(440, 44100) + tone(12000, 44100), 44100, 16000)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[200:-200], tone(440, 16000)[200:-200], atol=1e-3)


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ModuleNotFoundError, match="extra `audio`"):
        read_audio("a.wav")


def test_a_tag_that_is_not_utf8_changes_nothing(tmp_path):
    data = write_audio(tmp_path / "a.wav", tone()).read_bytes()
    assert b"Lavf" in data
    assert len(read_audio(io.BytesIO(data.replace(b"Lavf", b"caf\xe9")))[0]) == 48000


@pytest.mark.parametrize("start", [0.25, 0.5, 0.7])
def test_an_ogg_file_with_a_damaged_page_is_refused(tmp_path, start):
    data = bytearray(write_audio(tmp_path / "a.ogg", tone(seconds=8)).read_bytes())
    data[int(len(data) * start)] ^= 0xFF
    with pytest.raises(AudioError, match=r"damaged, and has no sound from \d\.\d to \d\.\d s"):
        read_audio(io.BytesIO(data))


def test_channels_that_would_cancel_out_give_the_loudest(tmp_path):
    samples, _ = read_audio(write_audio(tmp_path / "a.wav", -0.9 * tone(), tone()))
    np.testing.assert_allclose(samples, tone(), atol=1e-4)


def test_concatenated_files_of_different_formats_are_read_at_the_highest_rate(tmp_path):
    first = write_audio(tmp_path / "a.mp3", tone(), tone(), id3v2_version="0", write_xing="0")
    second = write_audio(tmp_path / "b.mp3", tone(880, 32000), rate=32000, id3v2_version="0", write_xing="0")
    samples, rate = read_audio(io.BytesIO(first.read_bytes() + second.read_bytes()))
    pitches = [np.abs(np.fft.rfft(part, rate)).argmax() for part in (samples[:40000], samples[-40000:])]
    assert (rate, pitches, round(len(samples) / rate, 1)) == (48000, [440, 880], 2.1)
