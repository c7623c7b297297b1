"""Tiny checkpoints of each family, and two ways to generate from one: transformers' and a batching loop."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from stepline.ipc.settings import StageSettings
from stepline.workers.hf.model import LanguageModel
from stepline.workers.models.rng import Rng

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


def settings_for(name, **keys):
    return StageSettings(model=f"hf:{name}", **keys)


def load(name, device="cpu", **keys):
    return LanguageModel(settings_for(name, **keys), torch.device(device))


def random_queries(count, longest=40, seed=0):
    draw = random.Random(seed)
    lengths = [1, longest, *(draw.randint(1, longest) for _ in range(count - 2))]
    return [(draw.choices(range(256), k=length), draw.randint(1, 12)) for length in lengths]


def generated(name, queries, device="cpu"):
    """What generate() gives each (prompt, max_steps) alone, without the stop token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    outputs = []
    for prompt, steps in queries:
        ids = torch.tensor([prompt], device=device)
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps, do_sample=False)
        outputs.append([t for t in whole[0, len(prompt) :].tolist() if t != model.generation_config.eos_token_id])
    return outputs


def batched(model, queries, slots, device="cpu"):
    """Continuous batching, with idle slots on the scratch row and NaN in every row that is handed out."""

    def tensor(values):
        return torch.tensor(values, dtype=torch.int64, device=device)

    def rng(numbers):
        return Rng(tensor(numbers), tensor([len(outputs[number]) for number in numbers]))

    model.allocate(slots + 1)
    outputs, waiting, owners = [[] for _ in queries], list(range(len(queries))), {}
    x, state = tensor([0] * slots), model.initial_state(slots, tensor([0] * slots))
    while waiting or owners:
        free = [slot for slot in range(slots) if slot not in owners]
        if joining := dict(zip(free, waiting, strict=False)):
            waiting, where = waiting[len(joining) :], tensor(list(joining))
            prompts = [tensor(queries[number][0]) for number in joining.values()]
            xs, sizes = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True), [len(p) for p in prompts]
            model._cache[:, where + 1] = torch.nan
            fresh = model.initial_state(len(sizes), where + 1)
            x[where], fresh = model.prefill(xs, tensor(sizes), fresh, rng(list(joining.values())), sizes)
            for whole, part in zip(state, fresh, strict=True):
                whole[where] = part
            owners |= joining
        for slot, number in list(owners.items()):
            token = int(x[slot])
            if token not in model.stop_tokens:
                outputs[number].append(token)
            if token in model.stop_tokens or len(outputs[number]) == queries[number][1]:
                del owners[slot]
        live = tensor([slot in owners for slot in range(slots)])
        numbers = [owners.get(slot, 0) for slot in range(slots)]
        x, state = model.step(x * live, tuple(part * live for part in state), rng(numbers))
    return outputs
