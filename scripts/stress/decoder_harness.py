"""Tiny random causal models, and two ways to generate from one: transformers', and a stage's scheduler and runner."""

import random
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from stepline.ipc.control import EngineConfig, Load, Probe
from stepline.ipc.layout import Layout
from stepline.ipc.link import Address, LinkConfig
from stepline.ipc.messages import DataMessage, RequestParams
from stepline.ipc.ring import RingShape
from stepline.ipc.settings import StageSettings
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.engine.requests import RequestTable
from stepline.workers.stage import LoadedStage, scheduler_for
from stepline.workers.values import unpack

START, END, VOCABULARY, WINDOW = 256, 257, 258, 12
_LAYERS = 4
# Each type of model has its own names. A size is set wherever a configuration has one of them.
_SIZES = {
    64: "hidden_size d_model n_embd word_embed_proj_dim embedding_size mamba_d_ssm lru_width",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim ffn_hidden_size intermediate_size_mlp dff",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank dense_intermediate_size",
    16: "head_dim global_head_dim swa_head_dim v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head "
    "hidden_size_per_layer_input mamba_chunk_size chunk_size mamba_head_dim kv_channels index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim state_size mamba_d_state ssm_state_size rotary_dim laurel_rank",
    4: "num_attention_heads n_head n_heads attention_heads decoder_attention_heads num_local_experts "
    "num_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads mamba_n_heads mamba_num_heads zero_expert_num "
    "num_hidden_layers decoder_layers num_layers n_layer n_layers",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk linear_num_key_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
    WINDOW: "sliding_window",
    START: "bos_token_id",
    END: "eos_token_id",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    300: "max_position_embeddings n_positions",
    0.1: "initializer_range init_std",
}
_BOTH = ["linear_attention", "full_attention"] * 2
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3], "mamba_n_heads": 8},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 4},
    "granitemoehybrid": {"layer_types": _BOTH, "mamba_n_heads": 8},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4, "window_size": WINDOW},
    "minicpm3": {"scale_emb": 1, "dim_model_base": 64},
    "zaya": {"num_experts_per_tok": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
}


def tiny_config(model_type, **options):
    """The default configuration of this type, with small sizes."""

    def shrunk(config):
        given = config.to_dict()
        sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
        values = {name: size for name, size in sizes.items() if name in given}
        values |= {"is_decoder": True} if "is_decoder" in given else {}
        if values.get("sliding_window") and not given["sliding_window"]:
            del values["sliding_window"]
        if "kv_lora_rank" in values:  # Latent attention has a key for each head, and derives its widths.
            values |= {"num_key_value_heads": 4, "v_head_dim": 8} | ({"head_dim": 8} if "head_dim" in given else {})
        if given.get("per_layer_config"):
            values["per_layer_config"] = {layer: {"head_dim": 32} for layer in (1, 3)}
        for name, value in given.items():
            if isinstance(value, list) and len(value) == given.get("num_hidden_layers") and name not in values:
                values[name] = [*(list(dict.fromkeys(map(_hashable, value))) * _LAYERS)[: _LAYERS - 1], value[-1]]
            elif isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
                values[name] = shrunk(inner)
        return values

    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**shrunk(kind()) | _SPECIAL.get(model_type, {}) | options)


def _hashable(value):
    return tuple(value) if isinstance(value, list) else value


def random_model(config):
    """Norms and biases are random too: at their initial ones and zeros, leaving them out would not show."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def random_queries(count, longest=40, seed=0):
    """Each is a prompt and its max_steps."""
    draw = random.Random(seed)
    lengths = [1, longest, *(draw.randint(1, longest) for _ in range(count - 2))]
    return [(draw.choices(range(1, 256), k=length), draw.randint(1, 12)) for length in lengths]


@torch.no_grad()
def load(name, device="cpu", **keys):
    """An hf: stage, loaded and probed in this process."""
    settings = StageSettings(model=f"hf:{name}", **keys)
    stage = LoadedStage(Load(settings, 0, 0, False, 0 if device == "cuda" else None, sharers=1, slots_limit=100))
    stage.probe(Probe(Layout.parse("int64"), extremes=False))
    return stage


@torch.no_grad()
def run(stage, queries, slots, chunk=3):
    """Each query's outputs, and the runner. A query comes in whenever a slot is free, with its number as its key."""
    count, ends = len(queries), (Address("stage", "here"),)
    link = LinkConfig(ends, ends, count, RingShape(1, 1, 8), 4096, 1, slots, chunk)
    config, table = EngineConfig(0, slots, chunk, link, link, (False,), False), RequestTable(count)
    runner, spec, device = stage.step_runner(config, table), stage.probed.spec, stage.model.device
    scheduler = scheduler_for(stage.model, spec, config, table, runner)
    if device.stream is not None:
        try:
            runner.capture_ahead()
        except CaptureError:
            runner.use_graphs(None)
    sender = SimpleNamespace(room=np.full(count, chunk), consumer_is_fed=False)
    outputs, opened = [[] for _ in queries], 0
    while opened < count or table.is_open.any():
        for number in range(opened, opened := min(count, opened + slots - table.is_open.sum())):
            _open(table, runner, number, *queries[number])
        batch = scheduler.schedule(sender, busy=False)
        if table.failed:
            raise RuntimeError(table.failed[0][1])
        output = runner.run(batch)
        scheduler.advance(batch)
        if output is None or output.block is None:
            continue
        steps = unpack(output.block.cpu(), spec.gives, (len(batch.requests), output.columns))  # This waits for the GPU.
        is_real = output.report[:, :-1].astype(bool)
        for row, step in zip(*is_real.nonzero(), strict=True):
            parts = steps.values() if isinstance(steps, dict) else [steps]
            values = tuple(part[row, step].item() for part in parts)
            outputs[batch.requests[row]].append(values if len(values) > 1 else values[0])
        scheduler.update(batch.requests, is_real.sum(1), output.report[:, -1])
        done, table.completed = np.array(table.completed, np.int64), []
        scheduler.release(done)
        table.close(done)
    return outputs, runner


def _open(table, runner, number, prompt, max_steps):
    request, counts = np.array([number]), np.array([len(prompt)])
    table.open(request, [number], [RequestParams(number, max_steps, False, {})])
    table.received[number], table.ended[number] = len(prompt), True
    message = DataMessage("stage", 0, len(prompt), request, counts, None, [], [], [], [], [], [])
    runner.inputs.accept(message, np.array(prompt)[:, None].view(np.uint8), np.array([True]))


def batched(stage, queries, slots, **options):
    return run(stage, queries, slots, **options)[0]


def generated(name, queries, device="cpu", **options):
    """What generate() gives each (prompt, max_steps) alone, without the stop token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # sdpa leaves the cap out.
    outputs = []
    for prompt, steps in queries:
        ids = torch.tensor([prompt], device=device)
        whole = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=steps, do_sample=False, **options
        )
        outputs.append([t for t in whole[0, len(prompt) :].tolist() if t != model.generation_config.eos_token_id])
    return outputs
