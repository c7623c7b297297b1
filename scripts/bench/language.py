"""Two 135M Llama-shaped models in a chain: stepline beside generate() and generate_batch, on the same queries."""

import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
import torch.nn.functional as F
import transformers
from timing import DEVICE, fastest, hardware
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import modeling_flash_attention_utils as flash
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stepline import Pipeline, Stage

SHAPE = {  # SmolLM2-135M's
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
SMALL_SHAPE = SHAPE | {"hidden_size": 144, "intermediate_size": 64, "num_hidden_layers": 2}
SHORTEST, LONGEST = 16, 256


class Query(NamedTuple):
    text: str
    steps: int  # in each stage


Run = Callable[[list[Query]], list[str]]
Continue = Callable[[list[list[int]], list[int]], list[list[int]]]


def save_model(folder: Path, seed: int, shape: dict[str, int]) -> None:
    """Random weights, with no end-of-text token, and a tokenizer whose words are the token ids."""
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, bos_token_id=None, eos_token_id=None))
    # With plain random weights, rounding would part any two runs within a few tokens. Here a token is mostly followed
    # by the next id, and the context overrules that once in a hundred steps or so, so outputs can be compared.
    with torch.no_grad():
        model.lm_head.weight.copy_(model.model.embed_tokens.weight.roll(1, 0))
        model.model.embed_tokens.weight *= 14
    model.bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(number): number for number in range(SHAPE["vocab_size"])}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def make_queries(count: int, seed: int) -> list[Query]:
    draw = random.Random(seed)
    prompts = (draw.choices(range(SHAPE["vocab_size"]), k=draw.randint(SHORTEST, LONGEST)) for _ in range(count))
    return [Query(" ".join(map(str, prompt)), draw.randint(SHORTEST, LONGEST)) for prompt in prompts]


@contextmanager
def stepline_chain(folders: list[Path], slots: int) -> Iterator[Run]:
    def run(queries: list[Query]) -> list[str]:
        futures = [pipe.submit(query.text, max_steps=query.steps) for query in queries]
        return [future.result() for future in futures]

    keys = {"dtype": "bfloat16", "slots": slots, "max_input": LONGEST, "generate": {"max_steps": LONGEST}}
    with Pipeline([Stage(f"hf:{folder}", **keys) for folder in folders]) as pipe:
        yield run


@contextmanager
def peer_chain(folders: list[Path], peer: Callable[[Any], Any]) -> Iterator[Run]:
    """Each model in turn takes all the queries, with text between them."""

    def run(queries: list[Query]) -> list[str]:
        texts = [query.text for query in queries]
        for tokenizer, generate in stages:
            texts = tokenizer.batch_decode(generate(tokenizer(texts)["input_ids"], [query.steps for query in queries]))
        return texts

    with ExitStack() as stack:
        stages = []
        for folder in folders:
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
            stages.append((transformers.AutoTokenizer.from_pretrained(folder), stack.enter_context(peer(model))))
        yield run


@contextmanager
def batched_generate(model: Any) -> Iterator[Continue]:
    """One batch of everything: a step is bound by Python, so smaller batches would only add steps."""

    def run(prompts: list[list[int]], steps: list[int]) -> list[list[int]]:
        rows = [torch.tensor(prompt) for prompt in prompts]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side="left").to(DEVICE)
        whole = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=max(steps))
        return [row[:count] for row, count in zip(whole[:, ids.shape[1] :].tolist(), steps, strict=True)]

    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for every length
    yield run


@contextmanager
def continuous_batching(model: Any) -> Iterator[Continue]:
    """generate_batch's manager, which keeps its graphs between calls and takes a limit for each request."""

    def run(prompts: list[list[int]], steps: list[int]) -> list[list[int]]:
        names = [manager.add_request(ids, max_new_tokens=count) for ids, count in zip(prompts, steps, strict=True)]
        outputs = {}
        while len(outputs) < len(names):
            result = manager.get_result(timeout=60)
            if result is None or result.error:
                raise RuntimeError(f"generate_batch failed: {result and result.error}")
            outputs[result.request_id] = result.generated_tokens
        return [outputs[name] for name in names]

    if DEVICE == "cuda" and not (flash.is_flash_attn_2_available() or flash.is_flash_attn_3_available()):
        lend_flash_attention(model)
    batching = transformers.ContinuousBatchingConfig(
        use_cuda_graph=True,
        allow_block_sharing=False,  # a repeated query must be computed again
        num_blocks=1280,
        max_batch_tokens=8192,
        max_requests_per_batch=512,
    )
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=LONGEST)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=batching) as manager:
        yield run


def lend_flash_attention(model: Any) -> None:
    """Without flash-attn, generate_batch masks one attention over all queries. Give it torch's copy of that kernel."""

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, **_):
        spans = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
        return torch.ops.aten._flash_attention_forward(q, k, v, *spans, 0.0, causal, False, scale=softmax_scale)[0]

    def dense(q, k, v, **_):  # called once, to learn the cache's shapes
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2)

    flash._lazy_imports = lambda *_, **__: (dense, varlen, None, None, None)
    names = ("paged|flash_attention_2", "flash_attention_2")  # transformers dropped the prefix along the way
    model.config._attn_implementation = next(name for name in names if name in ALL_ATTENTION_FUNCTIONS.valid_keys())


def measure(run: Run, queries: list[Query], warm_up: list[Query], runs: int) -> tuple[float, list[str]]:
    """The best run's seconds and outputs."""
    run(warm_up)
    seconds, outputs = fastest(lambda: run(queries), runs)
    if [len(output.split()) for output in outputs] != [query.steps for query in queries]:
        raise RuntimeError("an output has the wrong number of tokens")
    return seconds, outputs


def report(results: dict[str, tuple[float, list[str]]], queries: list[Query]) -> None:
    tokens = 2 * sum(query.steps for query in queries)
    print(f"{hardware()}, transformers {transformers.__version__}")
    print(f"{len(queries)} queries, {tokens} generated tokens")
    print(f"{'':16}{'seconds':>9}{'tokens/s':>10}{'stepline is':>13}{'outputs equal to generate()':>29}")
    for name, (seconds, outputs) in results.items():
        equal = statistics.mean(a == b for a, b in zip(outputs, results["generate()"][1], strict=True))
        print(f"{name:16}{seconds:9.2f}{tokens / seconds:10.0f}{seconds / results['stepline'][0]:12.1f}x{equal:29.0%}")


@click.command(help=__doc__)
@click.option("--queries", "count", default=512, show_default=True)
@click.option("--slots", default=512, show_default=True)
@click.option("--small", is_flag=True, help="Tiny models and two queries, to try the script on a CPU.")
def main(count: int, slots: int, small: bool) -> None:
    transformers.logging.disable_progress_bar()
    if small:
        count = slots = 2
    queries, results = make_queries(count, seed=0), {}
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, name) for name in ("first", "second")]
        for seed, folder in enumerate(folders):
            save_model(folder, seed, SMALL_SHAPE if small else SHAPE)
        # The graphs of the first two are warm only once they have met every size of batch.
        brief = [query._replace(steps=4) for query in queries]
        for name, starting, warm_up, runs in (
            ("stepline", stepline_chain(folders, slots), queries, 3),
            ("generate_batch", peer_chain(folders, continuous_batching), queries, 2),
            ("generate()", peer_chain(folders, batched_generate), brief, 1),
        ):
            with starting as run:
                results[name] = measure(run, queries, warm_up, runs)
            print(f"{name}: {results[name][0]:.2f} s", flush=True)
    report(results, queries)


if __name__ == "__main__":
    main()
