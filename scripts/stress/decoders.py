"""Runs a tiny random model of every causal type that transformers has, beside its own generate().

Queries join and leave the batch as it runs, and outgrow any sliding window. A type must give the same tokens, with the
same log-probabilities, or be refused at load. The exit status is 1 if one is wrong, or fails after it has loaded.
Name some types to run only those. A name with a slash is a checkpoint with real weights, which runs in float32.
"""

import sys
import tempfile
import warnings
from collections import Counter

import click
import torch
import transformers
from decoder_harness import END, batched, generated, load, random_model, random_queries, tiny_config
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from stepline.workers.errors import ModelError, summary

MOST_PARAMETERS = 3e7
# Trained weights round worse: for Pythia, transformers' own float32 is over 1e-3 from its float64.
TOLERANCE, REAL_TOLERANCE = 1e-3, 1e-2


def save(model_type, folder):
    config = tiny_config(model_type)
    with torch.device("meta"):
        if (size := transformers.AutoModelForCausalLM.from_config(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    model = random_model(config)
    model.generation_config = transformers.GenerationConfig(eos_token_id=END, pad_token_id=0)
    model.save_pretrained(folder)


def expected(folder, queries, device):
    """transformers' tokens for the queries, and their log-probabilities in one pass of its plainest attention."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens, logprobs = generated(folder, queries, device), []
    for (prompt, _), output in zip(queries, tokens, strict=True):
        logits = model(input_ids=torch.tensor([prompt + output]), use_cache=False).logits[0, len(prompt) - 1 :]
        logprobs += logits.log_softmax(1)[range(len(output)), output].tolist()
    return tokens, logprobs


@torch.no_grad()
def examine(model_type, device, compiled):
    """A verdict, and what there is to say about it."""
    queries = random_queries(7, longest=45)
    queries[-1] = queries[1][0][:40], 12  # It shares a page with an earlier prompt.
    with tempfile.TemporaryDirectory() as scratch:
        folder = model_type if "/" in model_type else scratch
        try:
            if folder is scratch:
                save(model_type, folder)
            tokens, logprobs = expected(folder, queries, device)
        except Exception as error:
            return "not built", summary(error)
        try:
            stage = load(folder, device, dtype="float32", compile=compiled, generate={"logprobs": True})
        except ModelError as error:
            return "refused", str(error).replace(f"hf:{folder} ", "")
        try:
            outputs = batched(stage, queries, slots=3)
        except Exception as error:
            return "FAILED", summary(error)
    if [[token for token, _ in output] for output in outputs] != tokens:
        return "WRONG", "its tokens differ"
    found = [logprob for output in outputs for _, logprob in output]
    gap = max(abs(ours - theirs) for ours, theirs in zip(found, logprobs, strict=True))
    notes = [f"within {gap:.0e}", *["recurrent"] * (not stage.model.reads_whole_input), *stage.probed.notes]
    return "equal" if gap <= (REAL_TOLERANCE if "/" in model_type else TOLERANCE) else "WRONG", "; ".join(notes)


@click.command(help=__doc__)
@click.argument("types", nargs=-1)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option("--compile", "compiled", type=click.Choice(["auto", "on", "off"]), default="auto", show_default=True)
def main(types, device, compiled):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    verdicts = Counter()
    for model_type in types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, text = examine(model_type, device, compiled)
        verdicts[verdict] += 1
        print(f"{model_type:25} {verdict:11}{' '.join(text.split()):.220}", flush=True)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    print(f"transformers {transformers.__version__}: {counts}")
    sys.exit(bool(verdicts["WRONG"] or verdicts["FAILED"]))


if __name__ == "__main__":
    main()
