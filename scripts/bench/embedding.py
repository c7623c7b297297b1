"""An embedder with random weights on mixed lengths: stepline beside sentence-transformers, in texts a second."""

import json
import random
import tempfile
from pathlib import Path

import click
import numpy as np
import torch
import transformers
from encoder_models import DTYPE, best_rate, compare
from timing import DEVICE, check, hardware, timed
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from stepline import Pipeline, Stage

# Width, heads, feed-forward width and layers.
SHAPES = {"minilm": (384, 12, 1536, 6), "base": (768, 12, 3072, 12), "small": (32, 2, 64, 1)}
SPECIAL, LONGEST = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"], 256
WORDS = [f"word{number}" for number in range(30000)]


def save_embedder(folder: Path, shape: str) -> None:
    width, heads, inner, layers = SHAPES[shape]
    torch.manual_seed(0)
    sizes = {
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
    }
    transformers.BertModel(transformers.BertConfig(**sizes)).to(DTYPE).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordPiece({word: number for number, word in enumerate(SPECIAL + WORDS)}))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
            for i, (name, path) in enumerate(paths.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": LONGEST},
        "1_Pooling/config.json": {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


@click.command(help=__doc__)
@click.option("--shape", type=click.Choice(list(SHAPES)), default="minilm")
@click.option("--count", default=30000)
def main(shape: str, count: int) -> None:
    from sentence_transformers import SentenceTransformer

    click.echo(f"{hardware()}; {shape}, {count} texts, {DTYPE}")
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=3 + int(draw.lognormvariate(3.5, 0.9)))) for _ in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        save_embedder(Path(folder), shape)
        with Pipeline([Stage(f"hf:{folder}", device=DEVICE)]) as pipe:
            first, _ = timed(lambda: list(pipe.map(texts)))
            seconds, vectors = timed(lambda: list(pipe.map(texts)))
        click.echo(f"stepline: {count / seconds:,.0f}, and {count / first:,.0f} the first time, as it captures graphs")
        torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for every length.
        peer = SentenceTransformer(folder, device=DEVICE, model_kwargs={"dtype": DTYPE})
        peer.encode(texts[:512])

    def agree(expected: np.ndarray) -> float:
        found = [torch.as_tensor(vector) for vector in vectors[::7]]
        check("stepline", found, torch.tensor(expected[::7]).float(), str(DTYPE).removeprefix("torch."))
        return count

    rate = best_rate("sentence-transformers", [128, 512], lambda size: peer.encode(texts, batch_size=size), agree)
    compare("sentence-transformers", count / seconds, rate, 2)


if __name__ == "__main__":
    main()
