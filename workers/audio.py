"""Reads audio files and changes sample rates. PyAV, which bundles FFmpeg, decodes, and soxr resamples."""

import os
import stat
from collections.abc import Iterable, Iterator
from functools import reduce
from importlib import import_module
from itertools import chain, groupby
from typing import IO, Any

import numpy as np

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a")
MAX_SAMPLES = 2**30
"""Six hours at 48 kHz, and 4 GiB. A small file of compressed silence can hold far more."""

# FFmpeg goes by a file's content, and some of its other formats are playlists that open further files and URLs.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,aac,aiff,matroska"
_FRAMES_AT_ONCE = 2**18
# Vorbis's timestamps may be off by a block of samples.
_LONGEST_BLOCK = 4096


class AudioError(ValueError):
    """A file cannot be read as audio."""


def read_audio(source: str | os.PathLike[str] | IO[bytes], most: int | None = None) -> tuple[np.ndarray, int]:
    """The float32 samples of a file, mixed by `to_mono`, and their rate. It takes a path or an open file."""
    av, most = _library("av"), most or MAX_SAMPLES
    name = source if isinstance(source, str | os.PathLike) else "the file"
    try:
        if not isinstance(source, str | os.PathLike):
            return _decode(av, source, most)
        if not stat.S_ISREG(os.stat(source).st_mode):  # noqa: PTH116
            raise AudioError("it is not a regular file")
        # Opened here, so that a name is never taken for a URL, and a job sees which file was read.
        with open(source, "rb") as file:  # noqa: PTH123
            return _decode(av, file, most)
    except av.FFmpegError as error:
        reason = f"it is damaged, or is not WAV, FLAC, MP3, Ogg or M4A ({error.strerror})"
    except OSError as error:
        reason = error.strerror or str(error)
    except ValueError as error:
        reason = str(error)
    raise AudioError(f"cannot read {name} as audio: {reason}")


def resample(samples: np.ndarray, rate: int, to: int) -> np.ndarray:
    """Mono samples at the rate `to`, as float32."""
    samples = np.ascontiguousarray(samples, np.float32)
    return samples if rate == to else _library("soxr").resample(samples, rate, to)


def to_mono(samples: np.ndarray) -> np.ndarray:
    """The mean of `[samples, channels]`, or the loudest channel if they cancel out, as they do when one is inverted."""
    channels = np.asarray(samples, np.float32).T
    if len(channels) == 1:
        return channels[0]
    total = reduce(np.add, channels)  # Many times as fast as a mean over so short an axis.
    # The powers of unrelated channels add up.
    if 4 * np.einsum("i,i", total, total) < np.einsum("ij,ij", channels, channels):
        return channels[channels.var(1).argmax()]
    return total / len(channels)


def _decode(av: Any, file: IO[bytes], most: int) -> tuple[np.ndarray, int]:
    head, size = file.read(8), file.seek(0, os.SEEK_END)
    if not size:
        raise AudioError("it is empty")
    # FFmpeg reads a WAV file as far as it goes. Some writers miscount its header, and one to a pipe states about 2 GiB.
    if head.startswith(b"RIFF") and size + 64 < (stated := int.from_bytes(head[4:], "little")) < 0x7FFF0000:
        raise AudioError(f"it is cut short, after {size:,} of {stated:,} bytes")
    file.seek(0)
    with av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise AudioError("it has no sound that can be decoded")
        stream = container.streams.audio[0]
        stream.codec_context.options = {"err_detect": "crccheck+explode"}  # Or damage would be decoded as noise.
        frames = container.decode(stream)
        samples, rate = _joined(av, _without_gaps(frames) if container.format.name == "ogg" else frames, most)
        if not (rate := rate or stream.codec_context.sample_rate):
            raise AudioError("it is damaged, and has no sound that can be decoded")
        if container.format.name == "flac" and len(samples) < (stream.duration or 0):  # Others may only estimate it.
            raise AudioError(f"it is cut short, after {len(samples):,} of {stream.duration:,} samples")
    return samples, rate


def _without_gaps(frames: Iterable[Any]) -> Iterator[Any]:
    """FFmpeg skips the damaged pages of an Ogg file, which shows only in the timestamps."""
    end = np.inf
    for frame in frames:
        if frame.time is not None:
            if frame.time > end + _LONGEST_BLOCK / frame.rate:
                raise AudioError(f"it is damaged, and has no sound from {end:.1f} to {frame.time:.1f} s")
            end = frame.time
        end += frame.samples / frame.rate
        yield frame


def _joined(av: Any, frames: Iterable[Any], most: int) -> tuple[np.ndarray, int]:
    """Mono samples at the frames' highest rate. Their format may change, as in files that were concatenated."""
    highest, seconds, blocks = 0, 0.0, []
    for (rate, *_), run in groupby(frames, lambda frame: (frame.rate, frame.layout.name, frame.format.name)):
        highest, to_float = max(highest, rate), av.AudioResampler("flt", frame_size=_FRAMES_AT_ONCE)
        for block in chain.from_iterable(map(to_float.resample, chain(run, [None]))):
            if round((seconds := seconds + block.samples / rate) * highest) > most:
                raise AudioError(f"it has over {most:,} samples; split it")
            blocks.append((to_mono(block.to_ndarray().reshape(block.samples, -1)), rate))
    return np.concatenate([np.empty(0, np.float32), *(resample(*block, highest) for block in blocks)]), highest


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "audio needs the extra `audio`; install it with `pip install av soxr`, "
            "or with `pip install '.[audio]'` in stepline's source folder"
        ) from None
