"""Which kind of model a checkpoint holds, and the classes that run that kind. Import it only for an `hf:` stage."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from stepline.ipc.control import Load
from stepline.ipc.settings import StageSettings
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import find_file, load_config
from stepline.workers.hf.encoders.codec import ClassifierCodec, EmbedderCodec
from stepline.workers.hf.encoders.model import Classifier, Embedder, EncoderModel, PlainEncoder
from stepline.workers.hf.paged import PagedModel
from stepline.workers.hf.reference import PlainGeneration
from stepline.workers.hf.seq2seq import layers
from stepline.workers.hf.seq2seq.codec import Seq2SeqCodec
from stepline.workers.hf.seq2seq.reference import PlainSeq2Seq
from stepline.workers.hf.seq2seq.stage import Seq2SeqModel
from stepline.workers.hf.text import Text
from stepline.workers.hf.whisper.codec import SpeechCodec
from stepline.workers.hf.whisper.reference import PlainWhisper
from stepline.workers.hf.whisper.stage import WhisperModel
from stepline.workers.models.kinds import Model


class Kind(NamedTuple):
    model: Callable[[Load, Device], Model]
    codec: Callable[[StageSettings], Any]
    """Has `encode` and `decode`, and loads no weights."""
    reference: Callable[[StageSettings, int, torch.device], Any]
    """transformers' own result for one query, which `verify` compares with. It is called as a `PlainLoop` is."""


CAUSAL = Kind(PagedModel, Text, PlainGeneration)
CLASSIFIER = Kind(partial(EncoderModel, Classifier), ClassifierCodec, partial(PlainEncoder, Classifier))
EMBEDDER = Kind(partial(EncoderModel, Embedder), EmbedderCodec, partial(PlainEncoder, Embedder))
SEQ2SEQ = Kind(Seq2SeqModel, Seq2SeqCodec, PlainSeq2Seq)
WHISPER = Kind(WhisperModel, SpeechCodec, PlainWhisper)

_OTHER_HEAD = re.compile(r"For(?!CausalLM|ConditionalGeneration|MaskedLM|PreTraining)[A-Z]\w+$")


def kind_of(settings: StageSettings) -> Kind:
    config = load_config(settings)
    saved_as = (config.architectures or [""])[0]
    if saved_as.endswith("ForSequenceClassification"):
        return CLASSIFIER
    if _OTHER_HEAD.search(saved_as):
        raise ModelError(
            f"{settings.model} is a {saved_as}, and hf: has no stage for that head; write a per: batch model for it"
        )
    if _is_embedder(settings, config, saved_as):
        return EMBEDDER
    if settings.truncate and (config.model_type == "whisper" or not config.is_encoder_decoder):
        raise ModelError(f"truncate cuts an encoder's text, and {settings.model} has no text encoder; remove it")
    if config.is_encoder_decoder:
        if config.model_type not in layers.FAMILIES:
            raise ModelError(
                f"{settings.model} is a {config.model_type!r} model, and the encoder-decoders that hf: runs are "
                f"{', '.join(layers.FAMILIES)}; for another, write a model file with step()"
            )
        return WHISPER if config.model_type == "whisper" else SEQ2SEQ
    for key in settings.generate.encoder_decoder_keys if settings.generate else ():
        raise ModelError(f"generate.{key} is for encoder-decoders, and {settings.model} is a causal model; remove it")
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ModelError(
            f"{settings.model} is a {config.model_type!r} model, which is of no kind that hf: stages run; "
            "write a model file with step()"
        )
    return CAUSAL


def _is_embedder(settings: StageSettings, config: Any, saved_as: str) -> bool:
    """An encoder without a head that we run, or any model that sentence-transformers has saved."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    generates = config.is_encoder_decoder or getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if (is_encoder and not generates and not saved_as.endswith("ForCausalLM")) or saved_as.endswith("EncoderModel"):
        return True
    with suppress(ModelError):  # Offline, the cache cannot tell of a file that nobody has asked for.
        return find_file(settings, "modules.json") is not None
    return False
