"""One stage's settings, as the config and `Stage` give them. The command line imports this, so it needs no torch."""

import pickle
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self, SupportsIndex

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, InstanceOf, model_validator

from stepline.ipc.layout import Layout

HF_PREFIX = "hf:"
HF_MAX_STEPS = 256
MOST_BEAMS = 32
MAX_STOP_BYTES = 512
PROMPT_FIELD = re.compile(r"\{(\{[^\W\d]\w*\})\}|\{([^\W\d]\w*)\}")
"""In a prompt, `{{name}}`, which stands for the text `{name}`, or else a `{name}` to fill in."""


def _check_type(text: str) -> str:
    Layout.parse(text)
    return text


def _check_column(text: str) -> str:
    if not re.fullmatch(r"\{[^\W\d]\w*\}", text) or text == "{input}":
        raise ValueError(f'{text!r} is neither a number nor a column\'s name in braces, such as "{{heat}}"')
    return text


def _check_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?|(GPU|MIG)-[0-9a-fA-F-]+", text):
        raise ValueError(f"{text!r} is not auto, cpu, cuda:N or a GPU's UUID")
    return text


def _check_split(text: str) -> str:
    if not re.fullmatch(r"sentences|lines|.+:\w+", text):
        raise ValueError(f"{text!r} is not sentences, lines or file.py:function")
    return text


Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(strict=True, gt=0)]
Column = Annotated[str, AfterValidator(_check_column)]
StopString = Annotated[str, Field(min_length=1)]
TypeText = Annotated[str, AfterValidator(_check_type)]


@dataclass(frozen=True)
class Pickled:
    """A live model, function or input, on its way from the Python API to a worker."""

    label: str
    data: bytes = field(repr=False)
    buffers: tuple[Any, ...] = field(default=(), repr=False)
    """The bytes of large arrays, which `data` refers to."""

    def load(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A socket then sends large data without copying it."""
        data = pickle.PickleBuffer(self.data) if int(protocol) >= 5 else self.data
        return self._received, (self.label, data, self.buffers)

    @classmethod
    def _received(cls, label: str, data: bytes | memoryview, buffers: tuple[Any, ...]) -> Self:
        return cls(label, bytes(data), buffers)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Generate(Section):
    max_steps: Count | None = None
    stop: int | StopString | list[int | StopString] | None = None
    feed: str | None = None
    beams: Annotated[Count, Field(le=MOST_BEAMS)] | None = None
    language: str | None = None
    source_language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    timestamps: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | Column | None = None
    top_k: Count | Column | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | Column | None = None
    repetition_penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] | Column | None = None
    no_repeat_ngram_size: Annotated[int, Field(strict=True, ge=0)] | None = None
    min_steps: Annotated[int, Field(strict=True, ge=0)] | None = None
    logprobs: bool | None = None
    n: Annotated[Count, Field(le=1024)] | None = None

    @property
    def stop_strings(self) -> list[str]:
        return [each for each in self._stops if isinstance(each, str)]

    @property
    def stop_tokens(self) -> list[int] | None:
        """None where the model's own end-of-text tokens hold, as they do beside strings alone."""
        tokens = [each for each in self._stops if isinstance(each, int)]
        return tokens if tokens or self.stop == [] else None

    @property
    def columns(self) -> dict[str, str]:
        """The sampling keys that each query has for itself, with the name of the value in its record."""
        keys = "temperature", "top_k", "top_p", "repetition_penalty"
        return {key: value[1:-1] for key in keys if isinstance(value := getattr(self, key), str)}

    @property
    def sampling(self) -> dict[str, float]:
        """The `temperature` and `top_p` that its keys amount to. One from a column counts as 1."""
        usual = {"temperature": float(bool(self.top_k or self.top_p or self.temperature)), "top_p": 1.0}
        return {key: given if isinstance(given := getattr(self, key), float) else usual[key] for key in usual}

    @property
    def _stops(self) -> list[int | str]:
        return self.stop if isinstance(self.stop, list) else [] if self.stop is None else [self.stop]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (size := sum(len(each.encode()) for each in self.stop_strings)) > MAX_STOP_BYTES:
            raise ValueError(f"the stop strings have {size} bytes, and may have {MAX_STOP_BYTES}; use shorter ones")
        if (self.n or 1) > 1 and (self.temperature == 0 or not (self.temperature or self.top_k or self.top_p)):
            raise ValueError("n would give the same greedy output each time; set a temperature above 0, or remove n")
        return self

    @property
    def encoder_decoder_keys(self) -> list[str]:
        """The keys that are set, of those that only an encoder-decoder follows."""
        named = [key for key in ("language", "source_language", "task", "timestamps") if getattr(self, key)]
        return named + ["beams"] * ((self.beams or 1) > 1)


class StageSettings(Section):
    model: str | InstanceOf[Pickled]
    name: str | None = None
    args: dict[str, Any] = {}
    weights: str | None = None
    reads: Name | Annotated[list[Name], Field(min_length=1)] | None = None
    split: Annotated[str, AfterValidator(_check_split)] | InstanceOf[Pickled] | None = None
    save: str | None = None
    sample_rate: Count | None = None
    via: Literal["steps", "value"] | None = None
    takes: TypeText | dict[str, TypeText] | None = None
    device: Annotated[str, AfterValidator(_check_device)] = "auto"
    dtype: Literal["float32", "bfloat16", "float16", "float64"] | None = None
    slots: Annotated[Count, Field(le=65536)] | Literal["auto"] = "auto"
    chunk: Annotated[Count, Field(le=1024)] | Literal["auto"] = "auto"
    replicas: Annotated[Count, Field(le=64)] = 1
    fuse: Literal["auto", "off"] = "auto"
    compile: Literal["auto", "on", "off"] = "auto"
    kv_bytes: Count | None = None
    state: list[str] | None = None
    per: Literal["step", "query", "batch", "value"] | None = None
    pad: Literal["on", "auto", "off"] | None = None
    context: dict[str, TypeText] = {}
    generate: Generate | None = None
    prompt: str | None = None
    system: str | None = None
    chat: bool = False
    keep: Literal["all", "last"] = "all"
    max_input: Count | None = None
    truncate: bool = False
    timeout: Annotated[float, Field(gt=0)] = 300

    is_served: ClassVar[bool] = False

    @property
    def hf_name(self) -> str | None:
        """The name or folder after `hf:`, if this is a language model stage."""
        is_hf = isinstance(self.model, str) and self.model.startswith(HF_PREFIX)
        return str(self.model).removeprefix(HF_PREFIX) if is_hf else None

    @property
    def runs_whole(self) -> bool:
        """Whether the model is called once on each query's whole input."""
        return self.per in ("query", "batch")

    @property
    def label(self) -> str:
        """What messages call this stage."""
        if self.name:
            return self.name
        return self.model.label if isinstance(self.model, Pickled) else re.split(r"[:/]", self.model.rstrip("/"))[-1]

    @property
    def prompt_names(self) -> set[str]:
        """What `prompt` and `system` fill in, `input` included."""
        return {name for _, name in PROMPT_FIELD.findall(f"{self.prompt or '{input}'} {self.system}") if name}

    @property
    def names(self) -> list[str]:
        """The record's values that its prompt and its sampling keys name."""
        return sorted((self.prompt_names | set((self.generate or Generate()).columns.values())) - {"input"})

    @property
    def max_steps(self) -> int | None:
        """The most steps that a query may generate; None if the stage does not generate."""
        given = self.generate.max_steps if self.generate else None
        return given or (HF_MAX_STEPS if self.hf_name else None)

    @model_validator(mode="before")
    @classmethod
    def _system_implies_chat(cls, given: Any) -> Any:
        return {"chat": True, **given} if isinstance(given, dict) and given.get("system") is not None else given

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        generate = self.generate or Generate()
        if self.hf_name is None:
            sampling = {key: value is not None for key, value in generate if key not in ("max_steps", "stop", "feed")}
            sampling["a string in stop"] = bool(generate.stop_strings)
            texts = {key: getattr(self, key) is not None for key in ("prompt", "system")}
            _refuse({**texts, "chat": self.chat, "truncate": self.truncate, **sampling}, "is only for hf: models")
            if self.generate and generate.max_steps is None:
                raise ValueError("generate needs max_steps, so that every query ends")
        else:
            given = {key: bool(getattr(self, key)) for key in ("state", "per", "context", "weights")}
            _refuse({**given, "feed": generate.feed is not None}, "does not apply to hf: models; remove it")
        if self.per:
            given = {key: bool(getattr(self, key)) for key in ("state", "generate", "context")}
            _refuse(given, f"needs a model with state, and per: {self.per} has none; remove one of them")
        if self.runs_whole:
            _refuse(
                {"compile: on": self.compile == "on", "kv_bytes": bool(self.kv_bytes)},
                "is only for step models; remove it",
            )
        _refuse(
            {"compile: on": self.compile == "on" and self.fuse == "off"}, "contradicts fuse: off; remove one of them"
        )
        _refuse({"pad": bool(self.pad) and self.per != "batch"}, "is only for per: batch; remove it")
        _refuse({"system": self.system is not None and not self.chat}, "is a chat's first message; remove chat: false")
        if not self.prompt_names or ("input" not in self.prompt_names and (self.split or isinstance(self.reads, str))):
            raise ValueError("prompt must contain {input}, where the text that the stage reads goes")
        if isinstance(self.reads, list):
            _refuse({"reads": len(set(self.reads)) < len(self.reads)}, "names something twice; remove one")
            _refuse({"split": bool(self.split)}, "takes one text, and reads is a list; name only one")
        _refuse({"sample_rate": bool(self.sample_rate) and not self.save}, "is only for a stage with save; remove it")
        if self.per == "value":
            keys = "takes", "dtype", "slots", "chunk", "fuse", "compile", "kv_bytes", "keep", "max_input"
            given = {key: getattr(self, key) != type(self).model_fields[key].default for key in keys}
            given["device"] = self.device not in ("auto", "cpu")
            _refuse(given, "does not apply to per: value, which is a plain function on the CPU; remove it")
        return self


class ServedStageSettings(StageSettings):
    """Of a server's last model. If it is a causal one, each request may have its own `temperature` and `top_p`."""

    is_served: ClassVar[bool] = True


def _refuse(given: dict[str, bool], reason: str) -> None:
    for key, is_given in given.items():
        if is_given:
            raise ValueError(f"{key} {reason}")
