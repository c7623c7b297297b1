"""Forms with real weights, and the corners that the random chains do not reach."""

import pytest
import torch
import zoo
from plain import assert_matches, stages, tokens
from torch import nn

from stepline import Pipeline, QueryError, Stage

LENGTHS = [0, 1, 2, 15, 16, 17, 70, 3, 33]


def test_stock_recurrent_modules_need_no_step(device):
    torch.manual_seed(0)
    modules = [
        nn.LSTM(5, 12, 2),
        nn.GRU(12, 9, batch_first=True, bias=False),
        nn.LSTM(9, 10, 2, proj_size=4, batch_first=True),
        nn.RNN(4, 7, 2, nonlinearity="relu"),
        nn.LSTMCell(7, 8),
        nn.GRUCell(8, 6),
        nn.RNNCell(6, 3),
    ]
    chain = [(module, {}) for module in modules]
    sequences = [torch.randn(length, 5) for length in LENGTHS]
    with Pipeline(stages(chain, device, slots=4), placement="streams") as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            assert_matches(output, chain, sequence)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1), ("float16", 0.02)])
def test_dicts_cross_stages_in_any_dtype(device, dtype, tolerance):
    torch.manual_seed(0)
    chain = [(zoo.Tagger(), {}), (zoo.Splitter(), {"chunk": 5}), (zoo.Joiner(), {"slots": 2})]
    sequences = [tokens(length, length) for length in LENGTHS]
    with Pipeline(stages(chain, device, dtype=dtype, slots=5)) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            assert f"rest: {dtype}[5]" in pipe.report().stages[2].takes
            assert output["sum"].dtype == torch.float32  # Joiner's sum, which nothing forces into 16 bits.
            assert_matches(output, chain, sequence, tolerance)


def test_a_nan_stays_in_its_own_query(device):
    torch.manual_seed(0)
    chain = [(nn.LSTM(3, 32), {"slots": 4, "chunk": 4}), (nn.GRU(32, 16), {"slots": 3, "chunk": 3})]
    sequences = [torch.randn(5 + number % 11, 3) for number in range(200)]
    for sequence in sequences[::3]:
        sequence[2] = torch.nan
    with Pipeline(stages(chain, device), max_streams=0) as pipe:
        outputs = list(pipe.map(sequences))
    for number, (sequence, output) in enumerate(zip(sequences, outputs, strict=True)):
        if number % 3:
            assert_matches(output, chain, sequence)
        else:
            assert output[2:].isnan().all() and not output[:2].isnan().any()


def test_idle_steps_never_run_a_counter_past_its_table(device):
    chain = [
        (zoo.Counter(10), {"chunk": 8}),
        (zoo.Counter(13, torch.float32), {"chunk": 16, "generate": {"max_steps": 4}}),
    ]
    sequences = [tokens(length) for length in (10, 9, 1, 10)]
    with Pipeline(stages(chain, device, slots=3)) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            assert_matches(output, chain, sequence)


def test_a_token_out_of_range_fails_alone_before_it_reaches_a_table(device):
    chain = [(zoo.Lookup(50), {"name": "first"}), (zoo.Double(), {}), (zoo.Lookup(90), {"name": "last"})]
    with Pipeline(stages(chain, device, slots=4)) as pipe:
        good, early, negative, late = (pipe.submit(each) for each in ([1, 2, 44], [1, 50], [-1], [3] * 20 + [45]))
        assert good.result().tolist() == [2, 4, 88]
        for future, message in (
            (early, "first: token id 50"),
            (negative, "first: token id -1"),
            (late, "last: a token"),
        ):
            with pytest.raises(QueryError, match=message):
                future.result()
        assert pipe.report().restarts == 0


def test_a_per_query_stage_sees_each_query_whole_and_unpadded(device):
    def length_and_sum(xs):
        return torch.stack([torch.tensor(xs.shape[1]), xs.sum()])[None]

    with Pipeline([Stage(length_and_sum, per="query", device=device, max_input=300_000)]) as pipe:
        sequences = [[1, 2, 3], [], [2] * 300_000]
        assert [output.tolist() for output in pipe.map(sequences)] == [[3, 6], [0, 0], [300_000, 600_000]]
        with pytest.raises(QueryError, match="length_and_sum: its input is over max_input, 300000 steps"):
            pipe.submit([1] * 300_001).result()


def test_draws_depend_on_the_seed_and_the_id_alone():
    def run(seed, slots):
        with Pipeline([Stage(zoo.Dice(), slots=slots, chunk=slots, device="cpu")], seed=seed) as pipe:
            return [pipe.submit(tokens(20), id=id).result().tolist() for id in ("a", "b", "a")]

    first = run(seed=1, slots=1)
    assert first[0] == first[2] != first[1]
    assert run(seed=1, slots=7) == first != run(seed=2, slots=1)


@pytest.mark.gpu
def test_a_step_that_reads_a_value_runs_eagerly_and_says_so(caplog):
    chain = [(zoo.Faulty("raise"), {"name": "reader"}), (zoo.Dice(), {})]
    with Pipeline(stages(chain, "cuda", slots=4), placement="streams") as pipe:
        assert_matches(pipe.submit(tokens(40), id=0).result(), chain, tokens(40))
        assert [stage.graphs for stage in pipe.report().stages] == [False, True]
    assert "reader runs without CUDA graphs" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mps", "allocator"), [("auto", "expandable_segments:True"), ("off", "backend:cudaMallocAsync")]
)
def test_fused_cells_run_in_two_processes_under_any_allocator(mps, allocator, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    torch.manual_seed(0)
    chain = [(zoo.Tagger(256), {}), (nn.GRU(6, 256), {})]
    sequences = [tokens(length, length) for length in range(80)]
    with Pipeline(stages(chain, "cuda:0", slots=32), mps=mps) as pipe:
        for sequence, output in zip(sequences, pipe.map(sequences), strict=True):
            assert_matches(output, chain, sequence, 1e-4)
        report = pipe.report()
    assert report.mps in (("private", "external") if mps == "auto" else ("off",))
    if "Async" not in allocator:  # Triton refuses the addresses that it deals out during a capture.
        assert "lstm_cell" in report.stages[0].fused and "gru_cell" in report.stages[1].fused
