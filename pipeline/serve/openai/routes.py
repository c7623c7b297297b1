"""The handlers of OpenAI's endpoints, and the shapes of their answers."""

import base64
import html
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import numpy as np
from aiohttp import web

from stepline.formats.results import to_json
from stepline.serve.channel import Answer
from stepline.serve.openai import bodies
from stepline.serve.openai.bodies import misfit
from stepline.serve.openai.choices import Batch, Choice, Choices
from stepline.serve.openai.queries import Offer
from stepline.serve.routes import send_json
from stepline.serve.tracker import RequestContext, RequestTracker
from stepline.serve.wire import Refusal, bad_request, json_response, openai_error

_FRAMES_A_SECOND = 100
_VECTORS_A_PIECE = 64


class OpenAIRoutes:
    """`table` lists the handlers for aiohttp. A request may also have the `own_fields` that the stages read."""

    def __init__(self, tracker: RequestTracker, own_fields: Collection[str]) -> None:
        self._tracker, self._own_fields, self._created = tracker, own_fields, int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._models),
            web.post("/v1/completions", self._completions),
            web.post("/v1/chat/completions", self._completions),
            web.post("/v1/embeddings", self._embeddings),
            web.post("/v1/audio/transcriptions", self._transcriptions),
        ]

    def _offer(self) -> Offer:
        stages = self._tracker.facts.stages
        reports = self._tracker.report.stages if self._tracker.report else []
        return Offer(stages, may_draw=not reports or any(stage.draws for stage in reports))

    async def _models(self, request: web.Request) -> web.Response:
        offer = self._offer()
        model = {"id": offer.name, "object": "model", "created": self._created, "owned_by": "stepline"}
        if (name := request.match_info.get("name")) not in (None, offer.name):
            raise Refusal(HTTPStatus.NOT_FOUND, f"this server's one model is {offer.name}", "model")
        return json_response(to_json(model if name else {"object": "list", "data": [model]}), HTTPStatus.OK)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        with self._tracker.admit(request) as context:
            offer = self._offer()
            kind = bodies.Chat if "/chat/" in request.path else bodies.Completion
            body, fields = kind.of(bodies.read_json(await context.read_body()), self._own_fields)
            if isinstance(body, bodies.Chat):
                inputs = [offer.chat_input(body)]
            else:
                inputs = bodies.inputs_of(body.prompt, "prompt", body.n)
            choices = Choices(context, offer.generations(body, inputs, fields), body.stops, body.stream)
            shapes = _Completion(offer.name, body, choices)
            if body.stream:
                return await _send_events(request, context, choices, shapes.chunks, shapes.last_chunks)
            await choices.finish()
            return await send_json(request, context, iter([to_json(shapes.whole())]))

    async def _embeddings(self, request: web.Request) -> web.StreamResponse:
        with self._tracker.admit(request) as context:
            offer = self._offer()
            body, fields = bodies.Embedding.of(bodies.read_json(await context.read_body()), self._own_fields)
            batch = Batch(context, offer.embeddings(bodies.inputs_of(body.input, "input"), fields))
            vectors, tokens = {}, 0
            while batch.running:
                place, answer = await batch.next()
                assert isinstance(answer, Answer)
                vectors[place], tokens = _vector(answer.output, body.dimensions), tokens + answer.input_steps
            rest = {"model": offer.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
            return await send_json(request, context, _embeddings_json(vectors, body.encoding_format, rest))

    async def _transcriptions(self, request: web.Request) -> web.StreamResponse:
        with self._tracker.admit(request) as context:
            offer = self._offer()
            form = bodies.read_form(await context.read_body(), request.headers.get("Content-Type", ""))
            body, fields = bodies.Transcription.of(form, self._own_fields, strict=False)
            choices = Choices(context, [offer.transcription(body, fields)], (), body.stream)
            (choice,) = choices.all
            if body.stream:
                return await _send_events(
                    request,
                    context,
                    choices,
                    lambda _, new: [{"type": "transcript.text.delta", "delta": new}] * bool(new),
                    lambda: [{"type": "transcript.text.done", "text": choice.text}],
                )
            await choices.finish()
            return _transcript(choice, body.response_format)


class _Completion:
    """The answer to a completion or a chat, whole or in chunks."""

    def __init__(self, model: str, body: bodies.Generation, choices: Choices) -> None:
        self._body, self._choices, self._is_chat = body, choices.all, isinstance(body, bodies.Chat)
        kind = "chat.completion" + ".chunk" * body.stream if self._is_chat else "text_completion"
        name = f"{'chat' * self._is_chat}cmpl-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self) -> dict[str, Any]:
        choices = [self._choice(place, each.text, each.finish_reason) for place, each in enumerate(self._choices)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunks(self, place: int, new: str) -> Iterator[dict[str, Any]]:
        if new:
            yield {**self._head, "choices": [self._choice(place, new, None)]}
        if reason := self._choices[place].finish_reason:
            yield {**self._head, "choices": [self._choice(place, "", reason)]}

    def last_chunks(self) -> Iterator[dict[str, Any]]:
        if self._body.stream_options.include_usage:
            yield {**self._head, "choices": [], "usage": self._usage()}

    def _choice(self, place: int, text: str, reason: str | None) -> dict[str, Any]:
        content: dict[str, Any] = {"text": text}
        if self._is_chat:
            role = {} if place in self._begun else {"role": "assistant"}
            self._begun.add(place)
            content = {"delta" if self._body.stream else "message": {**role, "content": text}}
        return {"index": place, **content, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> dict[str, int]:
        prompt = sum(each.input_steps for each in self._choices[:: self._body.n])
        completion = sum(each.output_steps for each in self._choices)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


async def _send_events(
    request: web.Request,
    context: RequestContext,
    choices: Choices,
    on_text: Callable[[int, str], Iterable[Any]],
    at_end: Callable[[], Iterable[Any]],
) -> web.StreamResponse:
    """As server-sent events. The status waits for the first, so that a bad input gets its 4xx."""

    def send(events: Iterable[Any], end: bytes = b"") -> Awaitable[None]:
        return context.send(response.write(b"".join(b"data: %b\n\n" % to_json(event) for event in events) + end))

    first = await choices.next()
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    await (response := web.StreamResponse(headers=headers)).prepare(request)
    try:
        await send(on_text(*first))
        while not choices.are_done:
            await send(on_text(*await choices.next()))
        await send(at_end(), b"data: [DONE]\n\n")
    except Refusal as refusal:  # It is too late for a status.
        await send([openai_error(refusal)])
    await context.send(response.write_eof())
    return response


def _vector(output: Any, dimensions: int | None) -> np.ndarray:
    with suppress(TypeError, ValueError):
        if (vector := np.asarray(output, "<f4")).ndim == 1:
            if dimensions not in (None, len(vector)):
                raise bad_request(f"this model's vectors have {len(vector)} dimensions; remove it", "dimensions")
            return vector
    raise misfit("its output is no vector")


def _embeddings_json(vectors: dict[int, np.ndarray], encoding: str, rest: dict[str, Any]) -> Iterator[bytes]:
    def item(place: int) -> bytes:
        data = b'"%b"' % base64.b64encode(vectors[place].tobytes()) if encoding == "base64" else to_json(vectors[place])
        return b'{"object":"embedding","index":%d,"embedding":%b}' % (place, data)

    for start in range(0, len(vectors), _VECTORS_A_PIECE):
        end = min(start + _VECTORS_A_PIECE, len(vectors))
        tail = b"],%b" % to_json(rest)[1:] if end == len(vectors) else b""
        yield (b"," if start else b'{"object":"list","data":[') + b",".join(map(item, range(start, end))) + tail


def _transcript(choice: Choice, form: str) -> web.Response:
    seconds = choice.input_steps / _FRAMES_A_SECOND
    answer: dict[str, Any] = {"text": choice.text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    if form == "verbose_json":
        segments = [{"id": number, **each} for number, each in enumerate(choice.output["segments"])]
        answer |= {
            "task": "transcribe",
            "language": choice.output["language"],
            "duration": seconds,
            "segments": segments,
        }
    if form.endswith("json"):
        return json_response(to_json(answer), HTTPStatus.OK)
    return web.Response(text=f"{choice.text}\n" if form == "text" else _subtitles(choice.output["segments"], form))


def _subtitles(segments: list[dict[str, Any]], form: str) -> str:
    """A blank line would end a cue, and WebVTT reads markup in one."""

    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return (
            f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{',' if form == 'srt' else '.'}{milliseconds:03}"
        )

    cues = ["WEBVTT"] * (form == "vtt")
    for number, each in enumerate(segments, 1):
        text = " ".join(each["text"].split())
        text = html.escape(text, quote=False) if form == "vtt" else text
        cues.append(f"{number}\n{clock(each['start'])} --> {clock(each['end'])}\n{text}")
    return "".join(f"{cue}\n\n" for cue in cues)
