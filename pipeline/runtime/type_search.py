"""Finds the type of each stage's input, stage by stage, and has the stage checked on it.

Steps from another stage have the type that it gives. For a value, samples show the type: real ones where the value
comes from the query or a column, and made-up ones where it comes from a model.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from stepline.config import Config
from stepline.config.graph import Edge, Node
from stepline.config.names import QUERY
from stepline.errors import SetupError
from stepline.ipc.control import Apply, CodecCommand, Decode, Encode, Join, ModelSpec, Split
from stepline.ipc.layout import Layout
from stepline.ipc.settings import Generate
from stepline.runtime import inputs
from stepline.runtime.inputs import InputType
from stepline.runtime.parts import join_values
from stepline.runtime.request import Request
from stepline.runtime.segment import last_step
from stepline.runtime.stage_run import made_up_steps, unpickled
from stepline.supervisor.links import fed_layout, streamed_fields
from stepline.supervisor.startup import LoadedPipeline
from stepline.workers.parts import Part, Parts, mark_tensors

_ENCODED_SAMPLES, _SAMPLES_FOR_LENGTHS = 8, 16
_SAMPLE_TEXT = "It was the first day of the week."
_NO_TYPE = "No query shows the type of an input step; give it as takes: int64, takes: float32[80] or the like"


class _Unusable(Exception):
    """A sample shows nothing, as a codec fails on it."""


def _text_in(node: Node, samples: list[Any]) -> str | None:
    """The name of what the stage reads, if that is text in every sample."""
    if not node.takes_mapping:
        samples = [{node.fed[0].name: each} for each in samples]
    for edge in node.fed:
        if samples and all(isinstance(text := each.get(edge.name), str) and text.strip() for each in samples):
            return edge.name
    return None


class TypeSearch:
    """One pass over the loaded stages. After `run`, it has their `specs` and the `types` of their inputs."""

    def __init__(
        self,
        config: Config,
        loaded: LoadedPipeline,
        samples: Sequence[Request] | None,
        count: int | None,
        unfinished: set[Request],
    ) -> None:
        """A sample is in `unfinished` while a codec works on it. If it kills the codec, the next search skips it."""
        self._config, self._loaded, self._nodes = config, loaded, loaded.graph.nodes
        self._samples, self._count, self._unfinished = samples, count, unfinished
        self.specs: dict[int, ModelSpec] = {}
        self.types: dict[int, InputType] = {}
        """Those of the steps that the supervisor gives."""
        self.lengths: tuple[int, ...] = ()
        """The steps in some of the first stage's inputs."""
        self.is_guessing = False

    def run(self, known: Mapping[int, InputType], extremes: bool) -> bool:
        """`known` are the types of an earlier run. Returns False if a type must wait for samples."""
        for node in self._nodes:
            if node.is_function:
                continue
            i, is_guess, fed = node.index, False, list[Layout]()
            if node.is_fed:
                fed, is_guess = ([known[i].layout], False) if known else self._candidates(node)
                if not fed:
                    return False
                self.is_guessing |= is_guess and node.takes_query
            try:
                self.specs[i] = spec = self._probe(node, candidates := self._with_rings(node, fed), extremes)
            except SetupError as error:
                raise SetupError(self._explain(node, str(error), is_guess)) from None
            if node.is_fed:
                info, layout = self._loaded.infos[i][0], fed_layout(node, self.specs)
                is_declared = bool(node.settings.takes) or info.takes_is_certain
                sets_own_type = info.has_weights or spec.takes != candidates[0]
                self.types[i] = InputType(layout, {} if node.rings else spec.bounds, is_declared, sets_own_type)
        return True

    def _with_rings(self, node: Node, fed: list[Layout]) -> list[Layout]:
        """The types to try on a stage, given those of what the supervisor gives it."""
        if node.rings and node.takes_mapping:
            streamed = streamed_fields(node, self.specs)
            fed = [Layout((*streamed, *rest)) for rest in [each.fields for each in fed] or [()]]
        elif node.rings:
            fed = [self.specs[producer].gives for producer in node.rings.values()]
        if node.settings.takes and set((declared := Layout.parse(node.settings.takes)).fields) != set(fed[0].fields):
            raise SetupError(f"{node.settings.label}: takes is {declared}, which does not fit; remove or correct it")
        return fed

    def _explain(self, node: Node, error: str, is_guess: bool) -> str:
        first, _, rest = error.partition("\n")
        stepped = [(edge.name, self.specs[edge.producer or 0].gives) for edge in node.reads if edge.via == "steps"]
        if stepped:
            given = "; and of ".join(f"{name}, {layout}" for name, layout in stepped)
            first = f"{self._config.locate(node.index, 'reads')}{first}\nIts input is the output of {given}."
        return "\n".join(filter(None, (first, rest, _NO_TYPE if is_guess else "")))

    def _probe(self, node: Node, candidates: list[Layout], extremes: bool) -> ModelSpec:
        """The stage gets the first type that it accepts."""
        guess, errors = self._loaded.infos[node.index][0].takes_guess, []
        for takes in candidates:
            # A model that looks its input up in a table may also swallow floats, and round them into token ids.
            if takes.float_fields and guess and not guess.float_fields and takes.as_integers() in candidates:
                with suppress(SetupError):
                    spec = self._loaded.probe(node.index, takes.as_integers(), extremes)
                    if len(spec.bounds) == len(takes.fields):
                        return spec
            try:
                return self._loaded.probe(node.index, takes, extremes)
            except SetupError as error:
                errors.append(error)
        raise errors[0]

    def _candidates(self, node: Node) -> tuple[list[Layout], bool]:
        """The types to try for what the supervisor gives a stage, and whether they are only guesses."""
        settings, info = node.settings, self._loaded.infos[node.index][0]
        if node.fed and all(edge.via == "steps" for edge in node.fed):
            given = {edge.name: self.specs[edge.producer or 0].gives for edge in node.fed}
            zipped = Layout(tuple(field for name, layout in given.items() for field in layout.under(name)))
            return [zipped] if node.takes_mapping else list(given.values()), False
        guess = [info.takes_guess] if info.takes_guess and not node.rings else []
        is_known = settings.takes or (info.takes_is_certain and guess)
        values, failure = ([], None) if is_known and node.index else self._sample_steps(node)
        inferred, lengths = inputs.infer(values, info.dtype)
        if (
            node.fed
            and not (inferred or node.encodes or node.fed[0].name == QUERY)
            and (name := _text_in(node, values))
        ):
            raise SetupError(
                f"{self._config.locate(node.index, 'reads')}{settings.label}: {name} is text, and the model takes "
                "numbers; give it an encode method, or put a per: value stage before it"
            )
        # A few queries say little about the lengths of those to come.
        if node.index == 0 and len(self._samples or ()) >= min(_SAMPLES_FOR_LENGTHS, self._count or math.inf):
            self.lengths = tuple(lengths)
        if settings.takes:
            streamed = {field.name for field in streamed_fields(node, self.specs)}
            return [
                Layout(tuple(each for each in Layout.parse(settings.takes).fields if each.name not in streamed))
            ], False
        if is_known:
            widened = Layout(tuple(f._replace(dtype="float64") if f.is_float else f for f in guess[0].fields))
            return [widened] if info.dtype == "float64" else guess, False
        if self._samples is None and self._needs_samples(node):
            return [], False
        if failure and not inferred and not guess and all(edge.producer is None for edge in node.fed):
            raise SetupError(f"{settings.label}: encode fails on the first queries: {failure}")
        fallback = [Layout.parse(dtype) for dtype in ("int64", "float32")]
        if node.takes_mapping and not node.encodes:
            fallback = [Layout(tuple(each.under(edge.name)[0] for edge in node.fed)) for each in fallback]
        return inferred or [*guess, *fallback], not inferred

    def _needs_samples(self, node: Node) -> bool:
        producers = [None if edge.producer is None else self._nodes[edge.producer] for edge in node.fed]
        return any(each is None or (each.is_function and self._needs_samples(each)) for each in producers)

    def _sample_steps(self, node: Node) -> tuple[list[Any], str | None]:
        """Some inputs of the stage, as sequences of steps, and the first reason why there are no more."""
        values, failure = list[Any](), None
        for sample in (self._samples or ()) if self._needs_samples(node) else [Request(None, None)]:
            if sample in self._unfinished:
                continue
            self._unfinished.add(sample)
            try:
                values += self._steps(node, sample)
            except _Unusable as error:
                failure = failure or str(error)
            self._unfinished.remove(sample)
            is_cheap = not node.encodes and all(edge.producer is None for edge in node.fed)
            if not is_cheap and len(values) >= _ENCODED_SAMPLES and inputs.infer(values, None)[0]:
                break
        return values, failure

    def _steps(self, node: Node, sample: Request) -> Iterator[Any]:
        value = self._input(node, sample)
        if not node.encodes:
            yield inputs.flatten(unpickled(value)) if node.takes_mapping else unpickled(value)
            return
        names = {edge.name: self._value(edge, sample) for edge in node.names}
        texts = self._call("encode", node, Split(value)).parts if node.settings.split else [value]
        for text in texts[:_ENCODED_SAMPLES]:
            encoded = self._call("encode", node, Encode(text, names))
            for part in encoded.parts if isinstance(encoded, Parts) else [encoded]:
                yield part.steps if isinstance(part, Part) else part

    def _input(self, node: Node, sample: Request) -> Any:
        values = {edge.name: self._value(edge, sample, node.is_function) for edge in node.fed}
        return values if node.takes_mapping else next(iter(values.values()), "")

    def _value(self, edge: Edge, sample: Request, is_for_function: bool = False) -> Any:
        if edge.producer is None:
            return sample.input if edge.name == QUERY else (sample.fields or {}).get(edge.name)
        node = self._nodes[edge.producer]
        if node.is_function:
            value = self._input(node, sample)
            if not node.settings.split:
                return self._call("encode", node, Apply(value))
            found = self._call("encode", node, Split(value))
            return join_values([self._call("encode", node, Apply(part)) for part in found.parts[:2]], found.separators)
        spec, is_decoded = self.specs[node.index], node.decodes and edge.via == "value"
        gives_one = spec.gives_one or node.settings.keep == "last"
        steps: Any = made_up_steps(spec, node.settings)
        if not is_decoded:
            value = mark_tensors(last_step(steps) if gives_one and is_for_function else steps)
            return [value] if gives_one and is_for_function and node.settings.split else value
        if node.settings.hf_name and not spec.gives_one:
            generate = node.settings.generate or Generate()
            text = {"text": _SAMPLE_TEXT, "tokens": [1], "logprobs": [-1.0]} if generate.logprobs else _SAMPLE_TEXT
            return [text] * generate.n if generate.n else text
        value = self._call("decode", node, Decode(steps))
        if self._loaded.infos[node.index][0].joins:
            value = self._call("decode", node, Join([value]))
        return join_values([value], ["", ""]) if node.settings.split else value

    def _call(self, method: str, node: Node, command: CodecCommand) -> Any:
        workers = self._loaded.workers
        (reply,) = workers.replies([workers.send(self._loaded.codecs(method, node.index)[0], command)])
        if reply.failure:
            raise _Unusable(reply.failure.text)
        return reply.value
