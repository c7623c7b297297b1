"""Tiny checkpoints of models that have an encoder."""

import random
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from stepline.ipc.control import EngineConfig, Load
from stepline.ipc.link import LinkConfig
from stepline.ipc.messages import DataMessage, RequestParams
from stepline.ipc.ring import RingShape
from stepline.ipc.settings import StageSettings
from stepline.workers.cuda.device import Cpu, Gpu
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.scheduler import Phase
from stepline.workers.hf.kinds import kind_of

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


def make_varied(model, inputs, end=END):
    """A random model says one token over and over. This one says many, and ends after a few."""
    head, tokens = model.get_output_embeddings(), torch.randint(VOCABULARY, (len(inputs), 12))

    def forward():
        """The logits, and a vector whose product with the decoder's usual output is 1."""
        seen = []
        with head.register_forward_pre_hook(lambda _, args: seen.append(args[0].mean((0, 1)))):
            return model(inputs, decoder_input_ids=tokens).logits, seen[0] / seen[0].square().sum()

    logits, usual = forward()
    head.weight -= logits.mean((0, 1))[:, None] * usual
    tokens = transformers.GenerationMixin.generate(model, inputs, min_new_tokens=12, max_new_tokens=12)
    logits, usual = forward()
    head.weight[end] += (logits.amax(2) - logits[..., end]).quantile(0.15) * usual


def save_seq2seq(folder, family, generation=None, **options):
    if family in ("t5", "mt5"):
        sizes = {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 2, "num_heads": 3, "initializer_factor": 2.0}
        sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
    else:
        sizes = {"d_model": 32, "max_position_embeddings": 64, "init_std": 0.4, "forced_eos_token_id": None}
        sizes |= {"tie_word_embeddings": False}
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    model = random_model(transformers.AutoModelForSeq2SeqLM, family, decoder_start_token_id=START, **(sizes | options))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(std=0.3)
    make_varied(model, torch.randint(VOCABULARY, (16, 12)))
    model.generation_config.update(**(generation or {}))
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return model


def load(folder, device="cpu", **keys):
    """A stage's model and its codec, in this process."""
    settings, place = StageSettings(model=f"hf:{folder}", **keys), Cpu() if device == "cpu" else Gpu()
    place.activate()
    kind = kind_of(settings)
    return kind.model(Load(settings, 0, 0, False, None, 1, 4), place), kind.codec(settings)


def run_in_process(model, queries):
    """Each (steps, max_steps) through the model's scheduler and runner, as (tokens, whether they are truncated).

    Queries arrive one a batch, outputs leave three tokens at a time, and news comes a batch late, as on a GPU.
    """
    info, n = model.describe(1), len(queries)
    link = LinkConfig((), (), n, RingShape(4, 7, info.takes_guess.row_bytes), None, 1, 0, 0)
    table, outputs, results, late = RequestTable(n), [[] for _ in queries], {}, []
    scheduler, runner = model.build(EngineConfig(0, info.slots, 3, link, link, (), False), table)
    runner.capture_ahead()
    for turn in range(10**5):
        if turn < n:
            (steps, max_steps), one = queries[turn], np.array([turn])
            table.open(one, [turn], [RequestParams(turn, max_steps, False, {})])
            message = DataMessage("", 0, len(steps), one, np.array([len(steps)]), None, [], [], [], [], [], [])
            runner.inputs.accept(message, info.takes_guess.pack(steps), [True])
            table.received[turn], table.ended[turn] = len(steps), True
        if batch := scheduler.schedule(SimpleNamespace(room=np.full(n, 3)), False):
            output = runner.run(batch)
            scheduler.advance(batch)
            late += [batch] * (batch.phase is Phase.STEP)
            if batch.phase is Phase.SEND:
                tokens = output.block.view(torch.int64).flatten().tolist()
                for request, token in zip(batch.requests.repeat(batch.counts), tokens, strict=True):
                    outputs[request].append(token)
        if len(late) > bool(batch):
            if model.device.stream:
                model.device.stream.synchronize()
            scheduler.update(late.pop(0).requests, None, None)
        scheduler.sweep()
        results |= {request: (outputs[request], table.truncated.item(request)) for request in table.completed}
        scheduler.release(np.array(table.completed, np.int64))
        table.completed = []
        if len(results) == n:
            return [results[request] for request in range(n)]
    raise AssertionError(f"only {len(results)} of {n} queries ended")
