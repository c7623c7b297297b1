"""Tiny checkpoints with a tokenizer, and the ways to generate from one that the sweep of all decoders has."""

import runpy
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from stepline.ipc.settings import StageSettings

_harness = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "stress" / "decoder_harness.py"))
load, run, batched, generated, random_queries, random_model, tiny_config = (
    _harness[name] for name in ("load", "run", "batched", "generated", "random_queries", "random_model", "tiny_config")
)
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
START, END, VOCABULARY = 256, 257, 258
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content | trim }}</s>{% endfor %}<s>assistant:"


def byte_tokenizer():
    """One token for each byte, after a start token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


def save_tiny(folder, family="llama", generation=None, **options):
    """Norms and biases are random too: at their initial ones and zeros, leaving them out would not show."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 256}
    if family != "gpt2":
        sizes |= {"intermediate_size": 80, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(sizes | tokens | options))
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    model.generation_config.update(**(generation or {}))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def save_type(folder, model_type, **options):
    """A tiny model of any type, with a sliding window of 12 if the type has one."""
    random_model(tiny_config(model_type, **options)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def settings_for(name, **keys):
    return StageSettings(model=f"hf:{name}", **keys)
