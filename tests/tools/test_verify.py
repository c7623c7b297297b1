import os
import re
from types import SimpleNamespace

import pytest
import torch
from hf.language_helpers import save_tiny, save_type

from stepline.config import Config
from stepline.ipc.layout import Layout
from stepline.ipc.settings import StageSettings
from stepline.supervisor.placement import StagePlacement
from stepline.supervisor.sizing import StagePlan
from stepline.tools.verify.compare import Difference, compare_stage
from stepline.tools.verify.plain import PlainRow, PlainStage
from stepline.tools.verify.ties import NearTies
from stepline.workers.models.rng import Rng

ODD = 7


def odd(name, by, **args):
    return {"model": f"odd_models:{name}", "args": {"home": os.getpid(), "by": by, **args}}


def test_every_form_matches(stepline, job, device):
    stages = [
        {"model": "zoo:Speaker", "context": {"speaker": "int64[2]"}, "replicas": 2},
        {"model": "zoo:Burster"},
        {"model": "zoo:mirror", "per": "query"},
        {"model": "zoo:mirror_batch", "per": "batch"},
        {"model": "zoo:Prefilled", "generate": {"max_steps": 9}},
        {"model": "zoo:Dice"},
        {"model": "zoo:OnSelf", "state": ["total", "recent"]},
        {"model": "zoo:Tagger", "keep": "last"},
    ]
    inputs = [{"id": n % 3, "input": list(range(3 * n)), "speaker": [n, 2], "max_steps": n + 1} for n in range(8)]
    result = stepline("verify", job(stages, inputs, device, placement="streams", seed=5))
    assert result.exit_code == 0 and "8 queries: 8 match." in result.stdout, result.output


def test_a_fault_is_traced_to_its_stage_step_and_value(stepline, job, device):
    stages = [{"model": "zoo:Double"}, {"model": "zoo:Double"}, odd("Shifted", 0.25)]
    result = stepline("verify", job(stages, [[1, 2, 3], [0, 0, 27, 1]], device, placement="streams"))  # 4 * 27 is 7.
    assert result.exit_code == 1 and "2 queries: 1 match, 1 do not match." in result.stdout
    assert "Shifted first diverges at its output step 2: " in result.stdout
    assert "the pipeline gave 7.25 and the plain loop 7 in level[1]" in result.stdout


def test_a_small_difference_is_measured(stepline, job):
    result = stepline("verify", job([odd("Shifted", 7e-4)], [[ODD]]))
    assert result.exit_code == 0 and "Largest relative difference: 1.0e-04" in result.stdout


def test_near_ties_in_an_early_stage_are_explained_and_followed(stepline, job, device):
    stages = [odd("Tied", 2e-6, margin=1e-6), {"model": "zoo:Hash"}]
    result = stepline("verify", job(stages, [[1, ODD, 2, 3, ODD, 4]], device))
    assert result.exit_code == 0 and "1 differ by rounding" in result.stdout, result.output
    for step in (1, 4):
        assert f"Tied: near tie at step {step}: argmax chose 1 (score 0.499999) over 0 (score 0.5)" in result.stdout
    assert "agrees to the end" in result.stdout


@pytest.mark.parametrize(
    ("stage", "step"), [(odd("Tied", 0.2, margin=0.1), 1), (odd("TiedAndWrong", 2e-6, margin=1e-6), 3)]
)
def test_a_tie_excuses_neither_a_wide_margin_nor_a_later_fault(stepline, job, stage, step):
    result = stepline("verify", job([stage], [[1, ODD, 2, 9]]))
    assert result.exit_code == 1 and f"first diverges at its output step {step}" in result.stdout


def test_a_threshold_is_a_tie_too(stepline, job):
    result = stepline("verify", job([odd("Gate", 2e-6)], [[1, ODD, 2]]))
    assert result.exit_code == 0 and "near tie at step 1: gt was within" in result.stdout


def test_steps_that_rounding_makes_meaningless_are_counted_as_not_compared(stepline, job):
    result = stepline("verify", job([odd("Chaos", 1e-7)], [[ODD] + [1] * 80]))
    assert result.exit_code == 0 and "1 compared only in part" in result.stdout
    assert "of 81, as rounding alone moves the plain loop as far" in result.stdout


def test_queries_join_a_running_batch_and_so_show_a_shared_position(stepline, job):
    config = job([{"model": "odd_models:SharedPosition", "slots": 4, "chunk": 2}], [[1] * 37 + [ODD] + [1] * 40] * 4)
    assert stepline("check", config).exit_code == 0
    result = stepline("verify", config)
    # Once in a while, the check of a running stage picks that very step, and is the first to find the fault.
    is_found = "first diverges at its output step 37" in result.stdout or "rows of the batch affect" in result.stderr
    assert result.exit_code != 0 and is_found, result.output


def test_precision_that_dtype_loses_is_reported(stepline, job):
    config = job([{"model": "odd_models:Elapsed", "dtype": "bfloat16"}], [[[1.0, 3.0], [1000.0, 1001.0]]])
    assert "output step 1: the pipeline gave 0 and the plain loop 1 in y[0]" in stepline("verify", config).stdout


def test_global_random_draws_are_named_as_the_cause(stepline, job):
    result = stepline("verify", job([{"model": "odd_models:Careless"}], [[1.0, 2.0]]))
    assert result.exit_code == 1 and "global generator" in result.stdout


def test_a_failure_matches_only_if_the_plain_loop_fails_too(stepline, job, device):
    stages = [{"model": "zoo:Lookup", "args": {"size": 10}, "max_input": 3}, odd("Picky", 1)]
    result = stepline("verify", job(stages, [[1], [50], {"inptu": 1}, None, [1, 1, 1, 1], [ODD]], device))
    assert re.search(r"2 records cannot be read.*line 3: no field is called 'input'", result.stderr, re.DOTALL)
    assert result.exit_code == 1 and "4 queries: 1 match, 2 fail both ways, 1 do not match." in result.stdout
    assert "only the pipeline fails: Picky: ValueError: not here" in result.stdout


def test_nothing_to_compare_is_no_success(stepline, job):
    assert stepline("verify", job([{"model": "zoo:Hash"}], [])).exit_code == 2
    assert stepline("verify", job([{"model": "zoo:Hash", "max_input": 1}], [[1, 2]])).exit_code == 1


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
@pytest.mark.hf
def test_language_models_are_compared_with_generate(stepline, job, tmp_path, device, dtype):
    first = save_tiny(tmp_path / "first", generation={"repetition_penalty": 1.3, "do_sample": True, "top_k": 5})
    sampling = {"max_steps": 12, "temperature": 0.8, "top_k": 40, "top_p": 0.9}
    stages = [
        {"model": f"hf:{first}", "generate": {"max_steps": 20, "stop": [3, 257]}, "chat": True, "dtype": dtype},
        {"model": f"hf:{save_tiny(tmp_path / 'second', 'gpt2')}", "generate": sampling, "dtype": dtype},
    ]
    inputs = ["Once upon", "a", {"input": "time there was", "max_steps": 3}, [5, 6, 7], "The end of it", "Z" * 30]
    result = stepline("verify", job(stages, inputs, device, placement="streams"))
    assert result.exit_code == 0, result.output
    assert ("6 queries: 6 match." if dtype == "float32" else "matches the plain loop") in result.stdout


@pytest.mark.hf
def test_samples_from_columns_with_stop_strings_and_logprobs_match(stepline, job, tmp_path, device):
    own = {"temperature": "{heat}", "top_k": "{k}", "repetition_penalty": "{penalty}", "max_steps": 10}
    first = {"generate": own | {"stop": ["a", "Q"], "logprobs": True}}
    stages = [
        {"model": f"hf:{save_type(tmp_path / 'first', 'lfm2')}", **first},
        {"model": f"hf:{save_tiny(tmp_path / 'second')}", "generate": own | {"n": 3}},
    ]
    inputs = [
        {"input": "Once upon", "heat": 0.7, "k": 30, "penalty": 1.4},
        {"input": [{"role": "user", "content": "Hi"}], "heat": 0, "k": 4, "penalty": 2},
        {"input": "a time", "heat": 1, "k": 1, "penalty": 0.5},
        {"input": [5, 6, 7], "heat": 1.5, "k": 999, "penalty": 1},
    ]
    result = stepline("verify", job(stages, inputs, device, placement="streams"))
    assert "4 queries: 4 match." in result.stdout, result.output


@pytest.mark.parametrize("generate", [{}, {"temperature": 1.0}])
def test_a_language_model_may_stray_only_at_a_near_tie(tmp_path, generate):
    settings = StageSettings(model=f"hf:{save_tiny(tmp_path)}", generate={"max_steps": 6, **generate})
    plan = StagePlan(StagePlacement(settings, 0, ()), SimpleNamespace(takes=Layout.parse("int64")), 1, 1)
    stage = PlainStage(plan, Config(stages=[settings]), torch.device("cpu"))
    prompt, query, margins = [torch.tensor([5])], PlainRow(0, {}, {}, None), []

    def stray(step, chosen, logits, draw):
        if step != 2:
            return chosen
        best, second = logits.topk(2)[0].tolist(), int(logits.topk(2)[1][1])
        margins.append((best[0] - best[1]) / best[0] if draw is None else 0.1)
        return second if draw is None else chosen + 1

    stage.loop.steer = stray
    strayed = stage.run(prompt, query).steps
    stage.tolerance = 1e-7
    assert compare_stage(stage, prompt, strayed, query).difference.step == 2
    stage.tolerance = 1.01 * margins[0]
    found = compare_stage(stage, prompt, strayed, query)
    assert not found.is_fault and [tie[:6] for tie in found.ties] == ["step 2"]


def test_a_draw_can_be_flipped_past_classes_with_no_weight():
    def draw():
        return Rng(torch.tensor([1]), torch.tensor([0]))

    share = float(draw().uniform()) + 1e-5
    logits = torch.tensor([[share, 0, 0, 0, 1 - share]]).log()
    with NearTies(1e-4, [], []) as ties:
        assert draw().categorical(logits) == 0
    with NearTies(1e-4, ties.found[:1], []):
        assert draw().categorical(logits) == 4


@pytest.mark.parametrize(
    ("actual", "expected", "step"),
    [
        ([1.0, torch.nan, torch.inf], [1.0, torch.nan, torch.inf], None),
        ([1.0, torch.nan], [1.0, 2.0], 1),
        ([1.0, 2.0], [1.0, 2.0, 3.0], 2),
        ([], [1.0], 0),
        ([5.0, 1e-4, 5.0], [5.0, -1e-4, 5.0], None),
        ([2**60, 2**60 + 1], [2**60, 2**60], 1),
    ],
)
def test_the_first_divergent_step(actual, expected, step):
    difference = Difference(*([torch.tensor([x]) for x in steps] for steps in (actual, expected)), 1e-3)
    assert difference.step == step and difference.text
