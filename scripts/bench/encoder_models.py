"""Encoder-decoders with random weights in the shapes of real ones, and what their benchmarks share.

A word is its token's id. Special tokens have weights of zero and are never chosen, so every query takes just the steps
that it asks for. Suppressing them would cost CTranslate2 more than the model does.
"""

from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers
from timing import DEVICE, timed, verdict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
# Width, heads, feed-forward width, encoder layers, decoder layers and vocabulary.
SHAPES = {
    "large": (1280, 20, 5120, 32, 32, 51865),
    "turbo": (1280, 20, 5120, 32, 4, 51865),
    "marian": (512, 8, 2048, 6, 6, 58101),
    "nllb": (1024, 16, 4096, 12, 12, 256206),
}
END, WHISPER_PROMPT = 50257, [50258, 50259, 50359, 50363]
WORDS = range(4, END)
"""The ids that are words in every vocabulary."""
# Whisper would otherwise try again, or drop, what random weights say.
NO_FALLBACK = {"generation_config": {"compression_ratio_threshold": None, "no_speech_threshold": None}}
_SENTENCE = 20


def babble(seconds: int, seed: int) -> np.ndarray:
    """Noise at 16 kHz that swells as speech does. Steady noise would be taken for silence."""
    noise = np.random.default_rng(seed).standard_normal(seconds * 16000, np.float32)
    return noise * (1.2 + np.sin(np.arange(len(noise), dtype=np.float32) / 800)) / 10


def word(token: int) -> str:
    return f"W{token}." if token % _SENTENCE == 0 else f"W{token}"


def tokens_of(text: str) -> list[int]:
    return [int(each.strip("W.")) for each in text.split()]


def save_whisper(folder: Path, shape: str, small: bool, counts: bool = False) -> Any:
    """With `counts` it says one id after another, which makes sentences of equal length."""
    tokens = {"eos_token_id": END, "pad_token_id": END, "bos_token_id": END, "decoder_start_token_id": END + 1}
    model = _random(transformers.WhisperForConditionalGeneration, shape, small, **tokens)
    names = ["endoftext", "startoftranscript", "en", *(f"l{number}" for number in range(98)), "translate"]
    names += ["transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
    special = [f"<|{name}|>" for name in (*names, *(f"{step / 50:.2f}" for step in range(1501)))]
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=448,
        lang_to_id={"<|en|>": WHISPER_PROMPT[1]},
        task_to_id={"transcribe": WHISPER_PROMPT[2], "translate": WHISPER_PROMPT[2] - 1},
        no_timestamps_token_id=WHISPER_PROMPT[3],
    )
    if counts:
        table = model.model.decoder.embed_tokens.weight
        model.proj_out.weight.copy_(table.roll(1, 0))
        model.proj_out.weight[WORDS[0]] = table[WHISPER_PROMPT[3]]
        table *= 200
    model.proj_out.weight[END:] = 0
    model.save_pretrained(folder)
    tokenizer = _tokenizer([*(f" {word(token)}" for token in range(END)), *special], special)
    tokenizer.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[0]).save_pretrained(folder)
    return model


def save_translator(folder: Path, shape: str, small: bool) -> Any:
    last = SHAPES[shape][-1] - 1
    pad, start = (last, last) if shape == "marian" else (1, 2)
    kind = transformers.MarianMTModel if shape == "marian" else transformers.M2M100ForConditionalGeneration
    tokens = {"bos_token_id": 0, "pad_token_id": pad, "eos_token_id": 2, "decoder_start_token_id": start}
    options = {"activation_function": "swish", "forced_eos_token_id": None} if shape == "marian" else {}
    model = _random(kind, shape, small, **tokens, **options, scale_embedding=True, max_position_embeddings=512)
    special = {0: "<s>", pad: "<pad>", 2: "</s>", 3: "<unk>"}
    model.generation_config = transformers.GenerationConfig(**tokens)
    model.get_output_embeddings().weight[list(special)] = 0
    model.save_pretrained(folder)
    tokenizer = _tokenizer([special.get(token) or word(token) for token in range(last + 1)], list(special.values()))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    names = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), special.values(), strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names).save_pretrained(folder)
    return model


def check_tokens(name: str, model: Any, source: torch.Tensor, prompt: list[int], tokens: list[int], beams: int) -> None:
    """Rounding parts any two runs, so each token is judged after those before it: it must be one that search keeps."""
    fed = torch.tensor([prompt + tokens[:-1]], device=DEVICE)
    logits = model(source.to(DEVICE), decoder_input_ids=fed, use_cache=False).logits[0, len(prompt) - 1 :].float()
    slack = logits.std() * (0.1 if DEVICE == "cuda" else 0.002)
    lowest = logits.topk(1 if beams == 1 else 2 * beams).values[:, -1]
    if not (logits[range(len(tokens)), tokens] >= lowest - slack).all():
        raise click.ClickException(f"{name}: an output has a token that the model would not choose")


def in_batches(items: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def best_rate(name: str, sizes: Sequence[int], run: Callable[[int], Any], check: Callable[[Any], float]) -> float:
    """A peer's work for each second, at its best size of batch. `check` returns the work that a result stands for."""
    rates = {}
    for size in sizes:
        try:
            seconds, result = timed(lambda size=size: run(size))
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            break
        rates[size] = check(result) / seconds
    torch.cuda.empty_cache()
    click.echo(f"{name}: " + ", ".join(f"{rate:,.0f} in batches of {size}" for size, rate in rates.items()))
    return max(rates.values())


def converted(folder: Path) -> dict[str, str] | None:
    """The arguments that load this checkpoint in CTranslate2, or None if that is not installed."""
    if not find_spec("ctranslate2"):
        click.echo("CTranslate2 is not installed")
        return None
    from ctranslate2.converters import TransformersConverter

    kind, target = str(DTYPE).removeprefix("torch."), f"{folder}-ctranslate2"
    TransformersConverter(str(folder), load_as_float16=DEVICE == "cuda").convert(target, quantization=kind)
    return {"model_path": target, "device": DEVICE, "compute_type": kind}


def compare(name: str, ours: float, theirs: float, target: float) -> None:
    click.echo(f"stepline beside {name}: {verdict(ours / theirs, target if DEVICE == 'cuda' else None)}")


def _random(kind: Any, shape: str, small: bool, **options: Any) -> Any:
    *sizes, vocabulary = SHAPES[shape]
    width, heads, inner, *layers = (64, 2, 128, 1, 2) if small else sizes
    for side, count in zip(("encoder", "decoder"), layers, strict=True):
        options |= {f"{side}_layers": count, f"{side}_attention_heads": heads, f"{side}_ffn_dim": inner}
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    is_tied = shape in ("marian", "nllb")
    with torch.device(DEVICE):
        config = kind.config_class(d_model=width, vocab_size=vocabulary, tie_word_embeddings=is_tied, **options)
        return kind(config).to(DTYPE).eval()


def _tokenizer(words: list[str], special: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({each: number for number, each in enumerate(words)}, special[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    return tokenizer
