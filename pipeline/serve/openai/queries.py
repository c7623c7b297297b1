"""Turns a request's options into queries for this pipeline, or says why it cannot honour them."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stepline.config import Config
from stepline.config.graph import Graph, Node
from stepline.ipc.control import Kind, Traits
from stepline.ipc.settings import Generate, ServedStageSettings, StageSettings
from stepline.runtime.inputs import InputError, max_steps
from stepline.runtime.request import Override
from stepline.serve.channel import Query
from stepline.serve.openai.bodies import Chat, Generation, Transcription, misfit
from stepline.serve.wire import bad_request
from stepline.workers.hf.messages import read_messages

_SMALLEST = float(np.finfo(np.float32).tiny)


def with_request_options(config: Config) -> Config:
    """The config of a server, whose last model is to take each request's own sampling options."""
    stages, last = list(config.stages), _last_model(config.stages)
    stages[last] = ServedStageSettings.model_construct(stages[last].model_fields_set, **dict(stages[last]))
    return config.model_copy(update={"stages": stages})


def _last_model(stages: Sequence[StageSettings]) -> int:
    """The last that generates, if any does."""
    return max(range(len(stages)), key=lambda i: (bool(stages[i].max_steps), i))


class Offer:
    """What a pipeline offers. Options about generating go to its last model, and those about audio to Whisper."""

    def __init__(self, stages: Sequence[tuple[Node, Traits]], may_draw: bool) -> None:
        self._graph, self._may_draw = Graph(tuple(node for node, _ in stages), {}), may_draw
        self._traits = [traits for _, traits in stages]
        self.name = "+".join(node.settings.label for node in self._graph.nodes)
        self._readers, self._last = self._graph.query_readers, self._graph.nodes[-1]
        self._first_kinds = {self._traits[node.index].kind for node in self._readers}
        self._last_kind = self._traits[-1].kind
        self._model = self._graph.nodes[_last_model([node.settings for node in self._graph.nodes])]
        self._generate = self._model.settings.generate or Generate()

    def generations(self, body: Generation, inputs: Sequence[Any], fields: dict[str, Any]) -> list[Query]:
        """`n` for each input. The first has the seed as its id, so it draws as that id does under `/run`."""
        self._check_ends(takes_audio=False, gives_text=True)
        limits = {body.max_tokens, body.max_completion_tokens if isinstance(body, Chat) else None} - {None}
        if len(limits) > 1:
            raise bad_request("max_tokens and max_completion_tokens differ; send one", "max_tokens")
        if limit := self._limit(next(iter(limits), None)):
            with suppress(InputError):  # The runtime refuses it, in the stage's name.
                limit = min(limit, max_steps(fields) or limit)
        own = Override(self._sampling(body, fields), limit)
        # A causal model's text is final as it comes, so the query can end at a stop string.
        stream = body.stream or (bool(body.stops) and self._last_kind is Kind.CAUSAL)
        return [
            Query(value, (f"{seed}-{sample}" if sample else seed,), fields, stream, overrides={self._model.index: own})
            for value in inputs
            for seed in [secrets.token_hex(12) if body.seed is None else body.seed]
            for sample in range(body.n)
        ]

    def chat_input(self, body: Chat) -> Any:
        """A causal model takes the messages. Any other takes one text."""
        if self._starts_with(Kind.CAUSAL):
            return body.conversation
        try:
            (role, text), *others = read_messages(body.conversation)
        except ValueError as error:
            raise bad_request(str(error), "messages") from None
        if others or role != "user":
            raise bad_request("this pipeline takes one text, and no conversation; send one user message", "messages")
        return text

    def embeddings(self, inputs: Sequence[Any], fields: dict[str, Any]) -> list[Query]:
        self._check_ends(takes_audio=False, gives_text=False)
        return [Query(value, (), fields) for value in inputs]

    def transcription(self, body: Transcription, fields: dict[str, Any]) -> Query:
        self._check_ends(takes_audio=True, gives_text=True)
        if body.temperature:
            raise bad_request("Whisper samples only to try a window again; send temperature 0", "temperature")
        if body.needs_times and not (self._last_kind is Kind.WHISPER and self._generate.timestamps):
            way_out = "end the pipeline in a Whisper stage with generate: {timestamps: true}"
            raise bad_request(f"{body.response_format} needs timestamps; {way_out}", "response_format")
        if body.timestamp_granularities and body.response_format != "verbose_json":
            raise bad_request("timestamp_granularities needs response_format verbose_json", "timestamp_granularities")
        if body.stream and body.needs_times:
            raise bad_request(f"{body.response_format} cannot be streamed; ask for json", "stream")
        overrides = {node.index: self._language(node, body.language.lower()) for node in self._readers if body.language}
        return Query(body.file, (), fields, body.stream, overrides=overrides)

    def _check_ends(self, takes_audio: bool, gives_text: bool) -> None:
        last, kind = self._last.settings, self._last_kind
        if not self._readers:
            problem = "no stage reads the query itself"
        elif takes_audio and not self._starts_with(Kind.WHISPER):
            problem = "it does not start with Whisper"
        elif Kind.WHISPER in self._first_kinds and not takes_audio:
            problem = "it takes audio"
        elif gives_text and last.generate and last.generate.n:
            problem = f"{last.label} gives a list, under generate.n"
        elif gives_text and (kind is Kind.ENCODER or last.save or not self._last.decodes):
            problem = f"{last.label} gives no text"
        elif not gives_text and kind and kind.generates:
            problem = f"{last.label} gives text, and no vector"
        else:
            return
        raise misfit(problem)

    def _starts_with(self, kind: Kind) -> bool:
        return self._first_kinds == {kind} and all(node.takes_query for node in self._readers)

    def _limit(self, tokens: int | None) -> int | None:
        model, label = self._model, self._model.settings.label
        # A limit would hold for all the stages that stream steps to each other.
        segment = next((nodes for nodes in self._graph.segments if model in nodes), ())
        if tokens and model.settings.split:
            raise bad_request(
                f"{label} has split, so a limit would hold for each part; remove max_tokens", "max_tokens"
            )
        if tokens and [node for node in segment if node.settings.max_steps] != [model]:
            raise bad_request(f"{label} has no limit that a request can set; remove max_tokens", "max_tokens")
        if tokens and tokens > (most := self._traits[model.index].max_steps or model.settings.max_steps or 0):
            way_out = "lower it, or raise generate.max_steps in the server's config"
            raise bad_request(f"max_tokens is {tokens}, and {label} allows {most}; {way_out}", "max_tokens")
        return tokens

    def _sampling(self, body: Generation, fields: dict[str, Any]) -> Mapping[str, bytes]:
        """The last model's context. A key that it takes from the record goes into `fields` instead."""
        traits, settings = self._traits[self._model.index], self._model.settings
        asked = {"temperature": body.temperature, "top_p": _SMALLEST if body.top_p == 0 else body.top_p}
        for key, name in ({key: key for key in settings.context} | self._generate.columns).items():
            if key in asked:
                fields[name] = fields.get(name, 1) if (value := asked.pop(key)) is None else value
        changed = {key: value for key, value in asked.items() if value not in (None, getattr(traits, key))}
        if traits.kind is Kind.CAUSAL:
            if "top_p" in changed and body.temperature is None and self._generate.temperature is None:
                changed["temperature"] = 1  # As under `generate:`, a cut means sampling.
            return {key: np.float32(value).tobytes() for key, value in changed.items()}
        if not traits.kind and self._may_draw and asked.get("temperature") is not None:
            raise bad_request(f"{settings.label} takes no temperature in its context:; remove it", "temperature")
        if body.temperature == traits.temperature == 0:
            changed.pop("top_p", None)  # No cut changes a greedy choice.
        for key in changed:
            usual = getattr(traits, key)
            raise bad_request(f"{settings.label} cannot take a request's own {key}; send {usual:g}, or remove it", key)
        return {}

    def _language(self, node: Node, code: str) -> Override:
        known = self._traits[node.index].languages or {"en": 0}
        if code not in known:
            raise bad_request(
                f"{node.settings.label} has no language {code!r:.20}; it knows {', '.join(sorted(known))}", "language"
            )
        return Override({"language": np.int64(known[code]).tobytes()})
