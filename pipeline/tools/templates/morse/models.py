"""Two step-by-step models in plain PyTorch. They need no training, so you can judge their output by eye.

A model says how one step goes, for a batch of n unrelated queries: every tensor starts with the dimension n, and no
row may affect another. An LSTM fits the same mould, with (h, c) as its state. Batching, devices, dtypes, eval() and
CUDA graphs are the runtime's job.
"""

import torch
from torch import Tensor, nn

SIGNS = ".- /"
DOT, DASH, GAP, SLASH = range(4)
# Morse code as a binary tree. Start at 1; a dot leads from i to 2i, and a dash to 2i + 1.
TREE = "**etianmsurwdkgohvf*l*pjbxcyzq**54*3***2*******16*******7***8*90"
PUNCTUATION = {0b1010101: ".", 0b1110011: ",", 0b1001100: "?", 0b1101011: "!"}
ROOT, UNKNOWN = 1, 127


class Morse(nn.Module):
    """Takes one sign a step, and gives a letter only when its code has ended."""

    letters: Tensor

    def __init__(self) -> None:
        super().__init__()
        letters = [PUNCTUATION.get(place, letter) for place, letter in enumerate(TREE.ljust(UNKNOWN + 1, "*"))]
        self.register_buffer("letters", torch.tensor([ord(letter) for letter in letters]))

    def encode(self, text: str) -> Tensor:
        """Optional, on the first stage: a query's input as steps, [T, ...]. An error fails that query alone."""
        if strange := set(text) - set(SIGNS):
            raise ValueError(f"{min(strange)!r} is not Morse code")
        return torch.tensor([SIGNS.index(sign) for sign in text], dtype=torch.int64)

    def initial_state(self, n: int) -> Tensor:
        """What n new queries start from: a tensor, or tuples, lists and dicts of them, with fixed shapes."""
        return torch.full((n,), ROOT)

    def step(self, sign: Tensor, place: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns (y, state, emit). Only the rows where emit is true hand their y on to the next stage."""
        # torch.where stands in for `if`: rows differ, and a CUDA graph cannot branch on a value.
        letter = torch.where(sign == SLASH, ord(" "), self.letters[place])
        emit = (sign == SLASH) | ((sign == GAP) & (place != ROOT))
        deeper = (2 * place + sign).clamp(max=UNKNOWN)
        return letter, torch.where(sign <= DASH, deeper, ROOT), emit

    def flush(self, place: Tensor) -> tuple[Tensor, Tensor]:
        """Optional: (y, emit) once the input has ended. The last letter has no gap after it."""
        return self.letters[place], place != ROOT


class Capitals(nn.Module):
    """The usual form: one output for each input step. It works on a query while Morse is still reading it."""

    ends: Tensor

    def __init__(self, sentence_ends: str) -> None:
        super().__init__()
        self.register_buffer("ends", torch.tensor([ord(mark) for mark in sentence_ends]))

    def initial_state(self, n: int) -> Tensor:
        return torch.ones(n, dtype=torch.bool)

    def step(self, letter: Tensor, capital_is_due: Tensor) -> tuple[Tensor, Tensor]:
        """Returns (y, state)."""
        is_letter = (letter >= ord("a")) & (letter <= ord("z"))
        ends_sentence = (letter[:, None] == self.ends).any(1)
        written = torch.where(is_letter & capital_is_due, letter + ord("A") - ord("a"), letter)
        return written, ends_sentence | (capital_is_due & (letter == ord(" ")))

    def decode(self, letters: Tensor) -> str:
        """Optional, on the last stage: a query's outputs, [T, ...] on the CPU, as a JSON value."""
        return "".join(map(chr, letters.tolist()))
