"""Tiny checkpoints of models that have an encoder."""

import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "deu_Latn"]
START, PAD, END, GERMAN = 0, 1, 2, 4
WORDS = [f"w{number}" for number in range(59)]
VOCABULARY = len(SPECIAL) + len(WORDS)


def word_tokenizer(**options):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIAL + WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", START), ("</s>", END)]
    )
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names, **options)


def random_model(auto_class, family, **options):
    """Norms and biases are random too: at their initial ones and zeros, leaving them out would not show."""
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": START, "pad_token_id": PAD, "eos_token_id": END}
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(family, **(tokens | options)))
    for parameter in model.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def random_texts(count, longest=30, seed=0):
    draw = random.Random(seed)
    lengths = [0, longest, *(draw.randint(1, longest) for _ in range(count - 2))]
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]
