"""Made-up sentences, spoken by espeak-ng, and the word error of a transcript."""

import random
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from stepline.workers.audio import read_audio, resample

RATE = 16000
WHO = "the old captain|my younger sister|a tired farmer|our new teacher|the village doctor|his best friend|a small boy"
DID = "painted|carried|discovered|borrowed|repaired|photographed|opened|sold|described|forgot|cleaned|ordered"
WHAT = "a wooden table|the yellow bicycle|an expensive camera|the morning newspaper|a basket of apples|the heavy door"
WHERE = "near the river|in the kitchen|behind the station|at the market|outside the library|on the second floor"
WHEN = (
    "before breakfast|during the storm|last summer|after the meeting|because it was raining|while everyone was asleep"
)


def sentences(count, seed=0):
    draw = random.Random(seed)
    parts = (WHO, DID, WHAT, WHERE, WHEN)
    chosen = ([draw.choice(part.split("|")) for part in parts[: draw.randint(3, 5)]] for _ in range(count))
    return [" ".join(words).capitalize() + "." for words in chosen]


def speak(text, voice="en-us"):
    """Samples at 16 kHz."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", path, "--stdin"], input=text.encode(), check=True)
        return resample(*read_audio(path), RATE)


def word_error(transcript, truth):
    found, wanted = (np.array(re.findall(r"[a-z']+", text.lower()), str) for text in (transcript, truth))
    distances = steps = np.arange(len(wanted) + 1)
    for word in found:
        without_insertions = np.r_[distances[0] + 1, np.minimum(distances[1:] + 1, distances[:-1] + (wanted != word))]
        distances = np.minimum.accumulate(without_insertions - steps) + steps
    return distances[-1] / len(wanted)
