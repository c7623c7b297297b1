"""Language models with random weights, in bfloat16.

`chain` is two models of SmolLM2-135M's shape, beside generate() and generate_batch. The other works run one model of
Qwen3-0.6B's shape: `greedy` and `top-p` on 256 queries of 100 to 1,024 tokens in and out, and `shared` on 1,024 queries
that have their first 1,500 tokens in common.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
import torch.nn.functional as F
import transformers
from timing import DEVICE, hardware, timed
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
QWEN_SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
SMALL_QWEN_SHAPE = QWEN_SHAPE | {"vocab_size": 4096, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SHORTEST, LONGEST = 16, 256
TOP_P = {"temperature": 0.7, "top_p": 0.9}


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
    save_tokenizer(folder, shape["vocab_size"])


def save_tokenizer(folder: Path, size: int) -> None:
    words = Tokenizer(models.WordLevel({str(number): number for number in range(size)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def make_queries(count: int, seed: int) -> list[Query]:
    """Every seed gives the same lengths, and other tokens, which no cache has."""
    draw, length = random.Random(seed), partial(random.Random(0).randint, SHORTEST, LONGEST)
    prompts = (draw.choices(range(SHAPE["vocab_size"]), k=length()) for _ in range(count))
    return [Query(" ".join(map(str, prompt)), length()) for prompt in prompts]


@contextmanager
def stepline_chain(folders: list[Path], slots: int, compiles: str) -> Iterator[Run]:
    def run(queries: list[Query]) -> list[str]:
        futures = [pipe.submit(query.text, max_steps=query.steps) for query in queries]
        return [future.result() for future in futures]

    keys = {"dtype": "bfloat16", "slots": slots, "max_input": LONGEST, "generate": {"max_steps": LONGEST}}
    with Pipeline([Stage(f"hf:{folder}", **keys, compile=compiles) for folder in folders]) as pipe:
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


def measure(run: Run, rounds: list[list[Query]]) -> tuple[float, list[list[str]]]:
    """The best seconds after the first round, and the last outputs as tokens. Only stepline keeps a leading space."""
    times, results = zip(*(timed(partial(run, queries)) for queries in rounds), strict=True)
    print("Rounds:", *(f"{each:.2f}" for each in times), "s", flush=True)
    seconds, texts, queries = min(times[1:]), results[-1], rounds[-1]
    outputs = [text.split() for text in texts]
    if list(map(len, outputs)) != [query.steps for query in queries]:
        raise RuntimeError("an output has the wrong number of tokens")
    return seconds, outputs


def report(results: dict[str, tuple[float, list[list[str]]]], queries: list[Query]) -> None:
    tokens, first, last = 2 * sum(query.steps for query in queries), next(iter(results)), next(reversed(results))
    ours, wanted = results[first][0], results[last][1]
    print(f"{len(queries)} queries, {tokens} generated tokens")
    print(f"{'':16}{'seconds':>9}{'tokens/s':>10}{f'{first} is':>17}{f'outputs equal to {last}':>31}")
    for name, (seconds, outputs) in results.items():
        equal = statistics.mean(a == b for a, b in zip(outputs, wanted, strict=True))
        print(f"{name:16}{seconds:9.2f}{tokens / seconds:10.0f}{seconds / ours:16.2f}x{equal:31.0%}")


def chain(root: Path, compiles: str, peers: bool, count: int, slots: int, small: bool) -> None:
    queries, results, folders = make_queries(count, seed=0), {}, [root / name for name in ("first", "second")]
    for seed, folder in enumerate(folders):
        save_model(folder, seed, SMALL_SHAPE if small else SHAPE)
    # Graphs are warm only once they have met every size of batch, and the sizes depend on the stages' pace.
    others, brief = [make_queries(count, seed) for seed in (1, 2, 3)], [query._replace(steps=4) for query in queries]
    runs = [("stepline", stepline_chain(folders, slots, compiles), others)]
    if peers:
        runs.append(("generate_batch", peer_chain(folders, continuous_batching), others[:2]))
        runs.append(("generate()", peer_chain(folders, batched_generate), [brief]))
    for name, starting, earlier in runs:
        with starting as run:
            results[name] = measure(run, [*earlier, queries])
        print(f"{name}: {results[name][0]:.2f} s", flush=True)
    report(results, queries)


def batch_queries(work: str, seed: int, small: bool) -> list[tuple[list[int], int]]:
    """Each query's prompt, as token ids, and its number of new tokens."""
    draw, scale = random.Random(seed), 16 if small else 1

    def tokens(count: int) -> list[int]:
        return draw.choices(range(SMALL_QWEN_SHAPE["vocab_size"]), k=count // scale)

    if work == "shared":
        prefix = tokens(1500)
        return [(prefix + tokens(50), 32 // scale) for _ in range(1024 // scale**2)]
    return [(tokens(draw.randint(100, 1024)), draw.randint(100, 1024) // scale) for _ in range(256 // scale)]


@torch.no_grad()
def check_choices(model: Any, queries: list[tuple[list[int], int]], texts: list[str], samples: bool) -> None:
    """Every output has its length. In a few, each token is one that transformers' logits allow, but for rounding."""
    outputs = [list(map(int, text.split())) for text in texts]
    if list(map(len, outputs)) != [steps for _, steps in queries]:
        raise click.ClickException("an output has the wrong number of tokens")
    for (prompt, steps), output in list(zip(queries, outputs, strict=True))[:: max(1, len(queries) // 4)]:
        tokens = torch.tensor([prompt + output], device=DEVICE)
        logits = model(tokens[:, :-1], logits_to_keep=steps).logits[0].float()
        reach = logits.gather(1, tokens[0, -steps:, None]) + 0.3 * logits.std(1, keepdim=True)
        above = ((logits / TOP_P["temperature"]).softmax(1) * (logits > reach)).sum(1)
        if (above > (TOP_P["top_p"] if samples else 0)).any():
            raise click.ClickException("an output has a token that transformers would not choose")


def batch_work(root: Path, works: list[str], compiles: str, small: bool) -> None:
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**SMALL_QWEN_SHAPE if small else QWEN_SHAPE)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(root)
    save_tokenizer(root, config.vocab_size)
    torch.backends.cuda.enable_cudnn_sdp(False)
    for samples in sorted({work == "top-p" for work in works}):
        generate = {"max_steps": 1024, "stop": [], **(TOP_P if samples else {})}
        started = time.perf_counter()
        with Pipeline([Stage(f"hf:{root}", generate=generate, compile=compiles)]) as pipe:

            def run(queries: list[tuple[list[int], int]], pipe: Pipeline = pipe) -> list[str]:
                return [each.result() for each in [pipe.submit(prompt, max_steps=steps) for prompt, steps in queries]]

            run([([1, 2, 3], 4)])
            stage = pipe.report().stages[0]
            print(f"ready in {time.perf_counter() - started:.0f} s, {stage.slots} slots, chunk {stage.chunk}")
            for work in (work for work in works if (work == "top-p") == samples):
                warm_up, queries = (batch_queries(work, seed, small) for seed in (1, 0))
                run([(prompt, max(min(steps, 32), steps // 8)) for prompt, steps in warm_up])
                seconds, texts = timed(partial(run, queries))
                check_choices(model, queries, texts, samples)
                rate = sum(steps for _, steps in queries) / seconds
                print(f"{work:8}{seconds:7.2f} s{rate:9.0f} tokens/s", flush=True)


@click.command(help=__doc__)
@click.argument("works", nargs=-1, type=click.Choice(["chain", "greedy", "top-p", "shared"]))
@click.option("--compile", "compiles", default="on", help="With auto and an empty cache, it times a first run.")
@click.option("--peers/--no-peers", default=True, help="Whether the chain also runs in transformers.")
@click.option("--queries", "count", default=512, show_default=True, help="For the chain.")
@click.option("--slots", default=512, show_default=True, help="For the chain.")
@click.option("--small", is_flag=True, help="Tiny models and a few queries, to try the script on a CPU.")
def main(works: tuple[str, ...], compiles: str, peers: bool, count: int, slots: int, small: bool) -> None:
    transformers.logging.disable_progress_bar()
    print(f"{hardware()}, transformers {transformers.__version__}")
    if small:
        count = slots = 2
    with tempfile.TemporaryDirectory() as root:
        if "chain" in works or not works:
            chain(Path(root), compiles, peers, count, slots, small)
        if others := [work for work in works if work != "chain"]:
            batch_work(Path(root, "qwen"), others, compiles, small)


if __name__ == "__main__":
    main()
