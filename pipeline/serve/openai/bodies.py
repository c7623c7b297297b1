"""The bodies of OpenAI's requests. Every option in them is honoured, or changes nothing, or is refused."""

import email.message
import email.parser
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from stepline.formats.json_records import parse_json
from stepline.ipc.settings import MAX_STOP_BYTES
from stepline.serve.wire import Refusal, bad_request

MOST_QUERIES = 2048
"""In one request."""
_MOST_STOPS, _MOST_FORM_FIELDS, _LONGEST_FORM_HEADER = 16, 64, 4096
# They say who asks, or have a meaning only beside an option that is refused.
_LABELS = ("model", "user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")

Count = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_BYTES)]


def misfit(reason: str) -> Refusal:
    return bad_request(f"this pipeline does not fit the endpoint, as {reason}; POST a record to /run")


def _explained(errors: ValidationError) -> Refusal:
    """An option of two possible types fails as both. The error about the type that it does not have says nothing."""
    error = max(errors.errors(), key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    name, last = str(error["loc"][0]), error["loc"][-1]
    if error["type"] == "missing":
        return bad_request(f"the request has no {name}; add it", name)
    if error["type"] == "extra_forbidden":
        return bad_request(f"{name} has no option {last!r:.60}; remove it", name)
    subject = f"each item of {name}" if isinstance(last, int) else last if last in StreamOptions.model_fields else name
    _, should, rule = error["msg"].partition(" should ")
    return bad_request(f"{subject} should {rule}" if should else f"{subject}: {error['msg']}", name)


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    neutral: ClassVar[Mapping[str, list[Any]]] = {}
    """The options that are not built, with the values that ask for nothing."""

    @classmethod
    def of(
        cls, given: Mapping[str, Any], own_fields: Collection[str], strict: bool = True
    ) -> tuple[Self, dict[str, Any]]:
        """The options, and the values for the pipeline's `own_fields`. A null counts as absent."""
        given = {name: value for name, value in given.items() if value is not None}
        options = {name: value for name, value in given.items() if name in cls.model_fields}
        for name, value in given.items():
            if name in options or name in own_fields or name in _LABELS:
                continue
            if name not in cls.neutral:
                raise bad_request(f"this server has no option {name!r:.60}; remove it", name[:60])
            if not any(value == each and (value is False) == (each is False) for each in cls.neutral[name]):
                raise bad_request(f"this server cannot honour {name}; remove it", name)
        try:
            return cls.model_validate(options, strict=strict), {
                name: given[name] for name in own_fields if name in given
            }
        except ValidationError as errors:
            raise _explained(errors) from None


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Generation(Body):
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=_MOST_STOPS)] = []
    n: Annotated[Count, Field(le=128)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    neutral = {"frequency_penalty": [0], "presence_penalty": [0], "logit_bias": [{}], "logprobs": [False]}

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class Completion(Generation):
    prompt: Any

    neutral = {**Generation.neutral, "echo": [False], "best_of": [1], "suffix": [""]}


class Chat(Generation):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None

    neutral = {
        **Generation.neutral,
        "top_logprobs": [0],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "store": [False],
    }

    @property
    def conversation(self) -> list[dict[str, Any]]:
        """Clients send earlier replies back with their empty keys."""
        kept = [{key: each for key, each in turn.items() if each or key == "content"} for turn in self.messages]
        return [turn | {"role": "system"} if turn.get("role") == "developer" else turn for turn in kept]


class Embedding(Body):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class Transcription(Body):
    file: bytes
    language: str = ""
    temperature: float | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = []
    stream: bool = False

    neutral = {"prompt": [""], "chunking_strategy": ["auto"]}

    @property
    def needs_times(self) -> bool:
        return self.response_format not in ("json", "text")


def inputs_of(value: Any, param: str, samples: int = 1) -> list[Any]:
    """A text or a list of token ids, or a list of those."""
    values = value if isinstance(value, list) and not (value and type(value[0]) is int) else [value]
    if not 0 < len(values) * samples <= MOST_QUERIES:
        raise bad_request(f"a request may make 1 to {MOST_QUERIES} queries, not {len(values) * samples}", param)
    if not all(isinstance(each, str | list) for each in values):
        raise bad_request(f"{param} is a text or a list of token ids, or a list of those", param)
    return values


def read_json(body: bytearray) -> dict[str, Any]:
    try:
        given = parse_json(bytes(body).removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise bad_request(f"the body is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise bad_request("the body must be a JSON object")
    return given


def read_form(body: bytearray, content_type: str) -> dict[str, Any]:
    """A multipart form's fields. `file` is the uploaded bytes, and the name that the client gave them is never read."""
    (header := email.message.Message())["Content-Type"] = content_type
    if header.get_content_type() != "multipart/form-data" or not (boundary := header.get_boundary()):
        raise bad_request("send the audio as the field `file` of a multipart form")
    *parts, end = (b"\r\n" + body).split(b"\r\n--" + boundary.encode(errors="replace"), _MOST_FORM_FIELDS + 1)
    if not end.startswith(b"--"):
        raise bad_request(f"the form is cut short, or has over {_MOST_FORM_FIELDS} fields")
    form: dict[str, Any] = {}
    for part in parts[1:]:
        head, _, data = part.partition(b"\r\n\r\n")
        headers = email.parser.BytesHeaderParser().parsebytes(head[:_LONGEST_FORM_HEADER].lstrip())
        name = str(headers.get_param("name", "", "Content-Disposition"))
        if not isinstance(form.get(name.removesuffix("[]"), []), list) or name in form:
            raise bad_request(f"the form has {name!r:.60} twice; send one")
        if name.endswith("[]"):
            form[name[:-2]] = [*form.get(name[:-2], ()), data.decode(errors="replace")]
        else:
            form[name] = data if name == "file" else data.decode(errors="replace")
    return form
