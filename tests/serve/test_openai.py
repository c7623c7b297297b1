"""OpenAI's endpoints, through the official client. The servers run in this process, where they start quickly."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from audio_files import write_audio
from hf.encoder_helpers import random_texts
from hf.language_helpers import byte_tokenizer, save_tiny
from hf.test_encoders import save
from hf.test_whisper import NO_RETRIES, plain, sound, whisper  # noqa: F401
from serve_client import ask, metric, say, wait_until

from stepline.config import Config
from stepline.runtime import Runtime
from stepline.serve.access import Access
from stepline.serve.backend import Backend
from stepline.serve.channel import Channel
from stepline.serve.frontend import Frontends
from stepline.serve.metrics import Counters
from stepline.serve.openai import with_request_options
from stepline.workers.audio import read_audio

openai = pytest.importorskip("openai")
pytestmark = [pytest.mark.hf, pytest.mark.filterwarnings("ignore:deprecated")]

TOKEN, STEPS = "sesame", 40
BEARER = {"Authorization": f"Bearer {TOKEN}"}
HELLO = [{"role": "user", "content": "Hello"}]


@contextmanager
def served(folder, device="cpu", **keys):
    stage = {"model": f"hf:{folder}", "name": "tiny", "device": device, "dtype": "float32", "slots": 4, **keys}
    config = with_request_options(Config.model_validate({"stages": [stage]}))
    counters, ready, (ours, theirs) = Counters(1), threading.Event(), socket.socketpair()
    backend, listener = Backend([Channel(ours)], counters), socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with closing(Runtime(config, print, 1, wake_on=[backend.poller.fileno()])) as runtime, ThreadPoolExecutor() as pool:
        runtime.start(None)
        frontend = Frontends(config, Access("127.0.0.1", TOKEN), counters, 1).serve(Channel(theirs), [listener])
        running = pool.submit(backend.run, runtime, ready.set), pool.submit(asyncio.run, frontend)
        try:
            assert ready.wait(60)
            with openai.OpenAI(base_url=f"{url}/v1", api_key=TOKEN, max_retries=0) as client:
                yield SimpleNamespace(url=url, client=client)
            assert wait_until(lambda: not any(map(counters.total, ("requests", "queries", "bytes"))), 30)
        finally:
            runtime.interrupt()
            running[0].exception()
            backend.stop("the test is over", 1)
            running[1].result()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def server(llama, request):
    with served(llama, request.param, chunk=2, generate={"max_steps": STEPS}) as server:
        yield server


@pytest.fixture
def complete(server):
    return lambda **options: server.client.completions.create(**{"model": "any", "prompt": "Once", **options})


def greedy(folder, ids, steps=STEPS):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = model.generate(torch.tensor([ids]), max_new_tokens=steps)[0, len(ids) :]
    return byte_tokenizer().decode(tokens, skip_special_tokens=True)


def joined(chunks):
    texts, reasons = {}, {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert choice.index not in reasons
        new = choice.delta.content if hasattr(choice, "delta") else choice.text
        texts[choice.index] = texts.get(choice.index, "") + new
        reasons |= {choice.index: choice.finish_reason} if choice.finish_reason else {}
    return [(texts[index], reasons[index]) for index in sorted(texts)]


def outcomes(answer):
    return [(choice.text, choice.finish_reason) for choice in answer.choices]


# These two come first, so that one fork server does for all three servers.
def test_embeddings_are_the_models_own_in_order_even_if_they_outnumber_the_queue(tmp_path):
    model, texts = save(tmp_path, transformers.AutoModel), random_texts(400, longest=5)
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    mask = batch.attention_mask[..., None]
    expected = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    with served(tmp_path) as server:
        answer = server.client.embeddings.create(model="any", input=texts)
        np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-4)
        assert answer.usage.prompt_tokens == mask.sum()
        one = server.client.embeddings.create(model="any", input=texts[1], encoding_format="float", dimensions=32)
        np.testing.assert_allclose(one.data[0].embedding, expected[1], atol=1e-4)
        with pytest.raises(openai.BadRequestError, match="have 32 dimensions"):
            server.client.embeddings.create(model="any", input="a", dimensions=8)
        with pytest.raises(openai.BadRequestError, match="gives no text"):
            server.client.chat.completions.create(model="any", messages=HELLO)


def test_a_transcription_takes_an_upload_and_its_language(whisper, tmp_path, device):  # noqa: F811
    folder, path = whisper[0], write_audio(tmp_path / "a.wav", sound(0, 5).flatten(), rate=16000)
    short = write_audio(tmp_path / "b.wav", sound(1, 2).flatten(), rate=16000)
    with served(folder, device, generate={"timestamps": True}, args=NO_RETRIES) as server:

        def transcribe(file=path, **options):
            return server.client.audio.transcriptions.create(model="whisper-1", file=file, **options)

        verbose = transcribe(response_format="verbose_json", timestamp_granularities=["segment"], temperature=0)
        assert verbose.text and verbose.duration == 5 and verbose.segments[-1].end > 2
        assert transcribe().text == transcribe(response_format="text").strip() == verbose.text
        *deltas, done = transcribe(stream=True)
        assert "".join(each.delta for each in deltas) == done.text == verbose.text
        assert transcribe(response_format="srt").count(" --> 00:00:0") == len(verbose.segments)
        assert transcribe(response_format="vtt").startswith(f"WEBVTT\n\n1\n00:00:{verbose.segments[0].start:06.3f}")

        tokenizer, frames = transformers.AutoTokenizer.from_pretrained(folder), read_audio(short)[0].reshape(-1, 160)
        for code in "de", "fr":
            keys = {"generate": {"timestamps": True, "language": code}, "args": NO_RETRIES}
            ((tokens, _),), _ = plain(folder, [(frames, None)], **keys)
            text = tokenizer.decode([each for each in tokens if each < len(tokenizer)], skip_special_tokens=True)
            found = transcribe(short, language=code, response_format="verbose_json")
            assert (found.language, found.text) == (code, text.strip())

        playlist = f"ffconcat version 1.0\nfile '{path}'\n".encode()
        for file in str(path).encode(), (str(path), b""), ("list.ffconcat", playlist):
            with pytest.raises(openai.BadRequestError, match="cannot read the file as audio"):
                transcribe(file)
        for option in {"language": "xx"}, {"prompt": "Hi"}, {"temperature": 0.5}, {"timestamp_granularities": ["word"]}:
            with pytest.raises(openai.BadRequestError, match=next(iter(option))):
                transcribe(**option)
        with pytest.raises(openai.BadRequestError, match="it takes audio"):
            server.client.completions.create(model="any", prompt=str(path))


def test_a_completion_is_what_transformers_generates(server, complete, llama):
    ids = byte_tokenizer().encode("Once")
    answer = complete(max_tokens=9, temperature=0, top_p=1, frequency_penalty=0, user="me", logprobs=None)
    assert outcomes(answer) == outcomes(complete(prompt=ids, max_tokens=9)) == [(greedy(llama, ids, 9), "length")]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (5, 9, 14)
    assert answer.model == server.client.models.list().data[0].id == server.client.models.retrieve("tiny").id


def test_a_chat_follows_the_template_whole_or_streamed(server, llama):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    ids = byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    options = {"model": "any", "messages": [{**messages[0], "role": "developer"}, *HELLO]}
    whole = server.client.chat.completions.create(**options)
    chunks = list(server.client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}))
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (greedy(llama, ids), len(ids))
    assert joined(chunks) == [(greedy(llama, ids), whole.choices[0].finish_reason)] and len(chunks) > 4
    assert (chunks[0].choices[0].delta.role, chunks[-1].usage) == ("assistant", whole.usage)
    again = [*HELLO, whole.choices[0].message.model_dump(), *HELLO]
    assert server.client.chat.completions.create(model="any", messages=again, max_completion_tokens=2).usage


def test_sampling_follows_each_requests_own_options_and_seed(server, complete):
    usual, hot = outcomes(complete()), {"temperature": 1.5, "seed": 7}
    samples = outcomes(complete(**hot, n=3))
    assert len({*samples, *usual, *outcomes(complete(temperature=1.5)), *outcomes(complete(**hot, top_p=0.5))}) == 6
    assert outcomes(complete(**hot, prompt=["Once", "Twice"], n=3))[:3] == samples
    assert outcomes(complete(**hot, top_p=0)) == outcomes(complete(top_p=1)) == usual
    assert ask(server, "/run", {"input": "Once"}, **BEARER)[1]["output"] == usual[0][0]


def test_streams_send_whole_characters_and_nothing_that_a_stop_string_removes(complete):
    options = {"temperature": 2, "seed": 1, "n": 8}
    whole = outcomes(complete(**options))
    assert joined(complete(**options, stream=True)) == whole
    assert any("\x7f" < character != "\ufffd" for text, _ in whole for character in text)
    stop = whole[0][0][10:15]
    cut = [(text.partition(stop)[0], "stop" if stop in text else reason) for text, reason in whole]
    assert joined(complete(**options, stop=stop, stream=True)) == outcomes(complete(**options, stop=[stop])) == cut


def test_stream_adds_text_to_its_lines(server):
    *lines, last = ask(server, "/stream", {"input": "Once"}, **BEARER)[1]
    assert "".join(line["text"] for line in lines) == last["output"] and len(lines) > 2
    *lines, _ = say(server, {"input": "On"}, {"input": "ce", "end": True}, **BEARER)
    assert "".join(line["text"] for line in lines) == last["output"]


def test_a_records_max_steps_holds_or_is_refused(server, complete):
    for tokens, steps in (2, 5), (5, 2):
        assert complete(max_tokens=tokens, extra_body={"max_steps": steps}).usage.completion_tokens == 2
    first, last = {"input": "On", "max_steps": 2}, {"input": "ce", "end": True}
    assert say(server, first, {**last, "max_steps": 2}, **BEARER)[-1]["truncated"]
    assert "in the first message" in say(server, first, {**last, "max_steps": 3}, **BEARER)[-1]["error"]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"stop": ["a", ""]}, "each item of stop should have at least 1 character"),
        ({"stop": ["a"] * 17}, "stop should have at most 16 items"),
        ({"stream_options": {"other": True}}, "stream_options has no option 'other'"),
        ({"stream_options": {"include_usage": 1}}, "include_usage should be a valid boolean"),
        ({"prompt": None}, "the request has no prompt"),
    ],
)
def test_a_bad_value_is_told_the_rule_that_it_breaks(complete, option, cause):
    with pytest.raises(openai.BadRequestError) as refused:
        complete(extra_body=option)
    assert (refused.value.param, refused.value.body["message"][: len(cause)]) == (*option, cause)


@pytest.mark.parametrize(
    "option",
    [
        {"frequency_penalty": 0.5},
        {"logprobs": 0},
        {"echo": True},
        {"logit_bias": {"5": 1}},
        {"top_k": 3},
        {"max_tokens": STEPS + 1},
        {"max_tokens": 0},
        {"temperature": "hot"},
        {"n": 1000},
        {"prompt": [None]},
        {"prompt": []},
    ],
    ids=json.dumps,
)
def test_an_option_that_is_not_honoured_is_a_400_that_names_it(complete, option):
    with pytest.raises(openai.BadRequestError) as refused:
        complete(extra_body=option)
    assert (refused.value.param, refused.value.type) == (*option, "invalid_request_error")


def test_errors_have_openais_shape_and_come_before_a_stream(server, complete):
    with pytest.raises(openai.BadRequestError, match="max_input is"):
        complete(prompt=["Once", "x" * 1000])
    with pytest.raises(openai.BadRequestError, match="outside the vocabulary"):
        complete(prompt=[999], stream=True)
    with pytest.raises(openai.BadRequestError, match="gives text, and no vector"):
        server.client.embeddings.create(model="any", input="a")
    with pytest.raises(openai.BadRequestError, match="does not start with Whisper"):
        server.client.audio.transcriptions.create(model="any", file=b"RIFF")
    with pytest.raises(openai.AuthenticationError, match="STEPLINE_TOKEN"):
        server.client.with_options(api_key="wrong").models.list()
    for path, body, status in ("/v1/completions", b"{", 400), ("/v1/completions", b"[]", 400), ("/v1/files", None, 404):
        found, answer = ask(server, path, body, **BEARER)
        assert (found, list(answer["error"])) == (status, ["message", "type", "param", "code"])


def test_a_client_that_leaves_cancels_all_its_queries(server, complete):
    before = metric(server, 'queries_total{outcome="cancelled"}', **BEARER)
    with complete(n=128, prompt=["Once"] * 16, stream=True) as chunks:
        next(chunks)
    assert wait_until(lambda: metric(server, "open_requests", **BEARER) == 0, 30)
    assert metric(server, 'queries_total{outcome="cancelled"}', **BEARER) > before + 1
