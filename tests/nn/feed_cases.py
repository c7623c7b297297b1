"""A tokenizer, encoders and texts that need no download, and the plain loop that a feed must equal."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

WORDS = [f"w{i}" for i in range(90)]
SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}


def make_tokenizer(special=True, **options):
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    if special:
        core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", **options)


def make_encoder(kind="bert", **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | {"intermediate_size": 64, "initializer_range": 0.1} | options)
    return AutoModel.from_config(config).eval()


def make_items(count, longest=40):
    """Each label is its item's index."""
    draws = random.Random(count)
    return [(" ".join(draws.choices(WORDS, k=draws.randint(1, longest))), i) for i in range(count)]


@torch.no_grad()
def plain(texts, tokenizer, encoder, pool=None, max_length=256):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
    batch = batch.to(encoder.device)
    mask = batch["attention_mask"]
    features = encoder(**batch).last_hidden_state * mask[..., None]
    return {None: features, "cls": features[:, 0], "mean": features.sum(1) / mask.sum(1, keepdim=True)}[pool], mask


def assert_plain(batches, items, tokenizer, encoder, tolerance=2e-4, **options):
    """Returns the indices that were served."""
    served = []
    for features, mask, labels in batches:
        assert features.device == mask.device == labels.device
        expected, expected_mask = plain([items[i][0] for i in labels.tolist()], tokenizer, encoder, **options)
        torch.testing.assert_close(mask.cpu(), expected_mask.cpu())
        torch.testing.assert_close(features.cpu(), expected.cpu(), atol=tolerance, rtol=tolerance)
        served += labels.tolist()
    return served
