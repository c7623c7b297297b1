"""Feed with real processes, against the plain loop. Starting one takes seconds, so tests share them."""

import copy
import os
import random
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from nn.feed_cases import assert_plain, make_encoder, make_items, make_tokenizer, plain
from transformers import AutoModel, AutoTokenizer

from stepline import Feed, PipelineError, SetupError
from stepline.ipc import driver

pytestmark = pytest.mark.hf

ITEMS = make_items(2500)
TOKENIZER = make_tokenizer()
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def workers():
    return {worker for fork_server in psutil.Process().children() for worker in fork_server.children()}


def survivors(watched):
    alive = psutil.wait_procs(watched, timeout=10)[1]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def skip_under_mps():
    if torch.cuda.is_available():
        torch.cuda.init()
        if driver.under_mps():
            pytest.skip("killing an MPS client with kernels in flight can hang the others")


def order(feed):
    return torch.cat([labels for _, _, labels in feed]).tolist()


@pytest.fixture(scope="module", params=DEVICES)
def usual(request):
    class InnerLayer(torch.nn.Sequential):
        device = torch.empty(0, device=request.param).device

        def forward(self, **batch):
            return SimpleNamespace(last_hidden_state=self[0](**batch, output_hidden_states=True).hidden_states[-2])

    encoder = InnerLayer(make_encoder()).to(request.param)
    plain(["w1"], TOKENIZER, encoder)  # This leaves hooks on it.
    encoder.train()  # The feed's copy must not drop out.
    with Feed(ITEMS, TOKENIZER, encoder, max_length=30, seed=5, device=request.param, workers=2) as feed:
        yield feed, encoder.eval()


def test_kept_batches_equal_the_plain_loops(usual):
    feed, encoder = usual
    batches = list(feed)
    assert [len(labels) for _, _, labels in batches] == [64] * 39 + [4]
    assert len(feed) == 40
    assert batches[0][0].device == encoder.device
    assert sorted(assert_plain(batches, ITEMS, TOKENIZER, encoder, max_length=30)) == list(range(2500))


def test_the_seed_and_the_epoch_fix_the_order(usual):
    feed, _ = usual
    feed.epoch = 0
    first, second = order(feed), order(feed)
    feed.epoch = 1
    assert order(feed) == second != first
    feed.epoch, feed.seed = 1, feed.seed + 1
    assert order(feed) != second


def test_an_epoch_after_a_break_is_whole(usual):
    feed, encoder = usual
    for steps in (1, 9):
        old = iter(feed)
        kept = [next(old) for _ in range(steps)]
    assert sorted(assert_plain(feed, ITEMS, TOKENIZER, encoder, max_length=30)) == list(range(2500))
    assert_plain(kept, ITEMS, TOKENIZER, encoder, max_length=30)
    with pytest.raises(PipelineError, match="two loops at once need two Feeds"):
        next(old)


def test_a_slow_stream_still_gets_its_own_batches(usual):
    feed, encoder = usual
    if encoder.device.type == "cpu":
        pytest.skip("only a GPU runs behind its host")
    with torch.cuda.stream(torch.cuda.Stream()):
        list(feed)  # A first allocation would wait for the stream.
        torch.cuda._sleep(10**9)
        assert_plain(list(feed), ITEMS, TOKENIZER, encoder, max_length=30)


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "encoder_device"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda:0", "cuda:1")])
def test_the_encoder_may_be_on_another_device(device, encoder_device):
    if encoder_device == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    encoder = make_encoder()
    with Feed(ITEMS, TOKENIZER, encoder, device=device, encoder_device=encoder_device, workers=1) as feed:
        batches = list(feed)
    assert batches[0][0].device.type == torch.device(device).type
    assert len(assert_plain(batches, ITEMS, TOKENIZER, encoder)) == 2500


def test_a_head_on_minilm_follows_the_plain_loops_loss():
    tokenizer, encoder = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    lines = [line for line in Path(random.__file__).read_text().splitlines() if len(line.split()) > 3][:70]
    items = [(line, len(line) % 2) for line in lines]
    sampler = random.Random(0).sample(range(70), 70)
    heads = [head := torch.nn.Linear(384, 2), copy.deepcopy(head)]
    optimizers = [torch.optim.SGD(head.parameters(), 0.05) for head in heads]

    def step(which, features, mask, labels):
        optimizers[which].zero_grad()
        loss = F.cross_entropy(heads[which](features).sum(1) / mask.sum(1, keepdim=True), labels)
        loss.backward()
        optimizers[which].step()
        return loss.item()

    with Feed(items, tokenizer, encoder, 16, sampler=sampler, drop_last=True, device="cpu") as feed:
        assert len(feed) == 4
        for start, (features, mask, labels) in zip([0, 16, 32, 48] * 2, [*feed, *feed], strict=True):
            texts, wanted = zip(*(items[i] for i in sampler[start : start + 16]), strict=True)
            expected = plain(list(texts), tokenizer, encoder)
            torch.testing.assert_close((features, mask), expected, atol=1e-4, rtol=1e-4)
            assert step(0, features, mask, labels) == pytest.approx(step(1, *expected, torch.tensor(wanted)), abs=1e-5)


def test_errors_reach_the_loop_and_a_dead_worker_ends_the_feed(device):
    if device == "cuda":
        skip_under_mps()

    class Moody:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            if index == 25:
                raise KeyError("no such row")
            text = {26: None, 27: "w89"}.get(index, "w1 w2")
            return text, {"index": index, "draw": random.random() + torch.rand(()).item(), "name": "x"}

    before, sampler = workers(), list(range(40))
    encoder = make_encoder(vocab_size=90)
    feed = Feed(Moody(), TOKENIZER, encoder, 10, sampler=sampler, device=device, workers=1)
    served = []
    with pytest.raises(PipelineError, match=r"(?s)dataset\[25\] raised KeyError.*in __getitem__"):
        served.extend(labels for _, _, labels in feed)
    assert [labels["index"].tolist() for labels in served] == [sampler[:10], sampler[10:20]]
    assert list(served[0]["name"]) == ["x"] * 10
    for index, message in [
        (26, r"dataset\[26\] should be \(text, label\)"),
        (27, "gave id 93, and the encoder has 90"),
    ]:
        sampler[:] = [index]
        with pytest.raises(PipelineError, match=message):
            list(feed)

    sampler[:], feed.epoch = range(20), 0
    first, second = ([labels["draw"] for _, _, labels in feed] for _ in range(2))
    assert torch.equal(first[1], served[1]["draw"])
    assert len(set(torch.cat(first + second).tolist())) == 40

    sampler[:] = [0] * 10**6
    started, loop = workers() - before, iter(feed)
    features, _, _ = next(loop)
    os.kill(max(started, key=lambda process: (process.create_time(), process.pid)).pid, signal.SIGKILL)
    with pytest.raises(PipelineError, match="the encoder: its worker was killed"):
        list(loop)
    assert not survivors(started)
    torch.testing.assert_close(features.cpu(), plain(["w1 w2"] * 10, TOKENIZER, encoder)[0], atol=1e-4, rtol=1e-4)
    with pytest.raises(PipelineError, match="closed"):
        list(feed)


SCRIPT = """
import sys, torch, stepline

class Encoder(torch.nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)

def tokenize(texts, truncation, max_length):
    return {"input_ids": [list(text.encode()[:max_length]) for text in texts]}

feed = stepline.Feed([("some text", 0)] * 10**5, tokenize, Encoder(256, 8), workers=1)
loop = iter(feed)
print(list(next(loop)[0].shape), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_script_without_a_main_guard_leaves_nothing_behind(killed, tmp_path_factory):
    if killed:
        skip_under_mps()
    folder = tmp_path_factory.mktemp("t")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=os.environ | {"TMPDIR": str(folder)}, **pipes) as script:
        assert script.stdout.readline() == "[64, 9, 8]\n"
        started = psutil.Process(script.pid).children(recursive=True)
        sockets = [Path(each.laddr) for each in started[-1].net_connections("unix") if "stepline-" in each.laddr]
        if killed:
            script.kill()
        assert "Traceback" not in script.communicate()[1]
    assert script.returncode == (-signal.SIGKILL if killed else 0)
    assert len(started) == 3
    assert not survivors(started)
    assert not sockets[0].parent.parent.exists()


def test_what_cannot_be_sent_is_refused_and_nothing_stays():
    before = workers()
    with pytest.raises(SetupError, match=r"the dataset or the tokenizer cannot be sent.*lock"):
        Feed([("w1", threading.Lock())], TOKENIZER, make_encoder())
    assert workers() <= before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": iter(ITEMS)}, r"needs len\(\) and indexing"),
        ({"tokenizer": "bert-base-uncased"}, "the tokenizer is a str"),
        ({"encoder": "bert-base-uncased"}, "the encoder is a str"),
        ({"pool": "max"}, "pool should be"),
        ({"batch_size": 0}, "batch_size should be an integer of at least 1"),
        ({"max_length": None}, "max_length should be an integer"),
        ({"cache_bytes": True}, "cache_bytes should be an integer"),
        ({"device": "cuda:99"}, "the devices here are cpu"),
        ({"encoder_device": "gpu"}, "encoder_device is 'gpu'"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(SetupError, match=message):
        Feed(**{"dataset": ITEMS, "tokenizer": TOKENIZER, "encoder": torch.nn.Identity()} | change)


def test_the_example_runs_and_learns(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "configs" / "python" / "feed.py"))
    assert capsys.readouterr().out.splitlines()[-1] == "accuracy 1.00"
