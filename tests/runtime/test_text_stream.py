"""A stream's text is never taken back."""

from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from hf.language_helpers import save_tiny, settings_for
from tokenizers import Tokenizer, decoders, models

from stepline.ipc.control import Kind
from stepline.runtime.text_stream import TextStream
from stepline.workers.hf.text import Text


def stream(kind, drafts, final, **keys):
    sent = []
    node = SimpleNamespace(settings=settings_for("any", **keys), joins=False)
    text = TextStream(node, kind, lambda steps, new: sent.append((len(steps), new)))
    for draft in drafts:
        text.add(np.zeros(1))
        text.publish(draft)
    text.publish(final, is_final=True)
    assert sum(steps for steps, _ in sent) == len(drafts)
    return [new for _, new in sent]


@pytest.mark.parametrize(
    ("kind", "drafts", "final", "expected"),
    [
        (Kind.CAUSAL, ["a\ufffd", "aé", "aé\ufffd"], "aé\ufffd", ["a", "é", "", "\ufffd"]),
        (Kind.CAUSAL, ["E", "Eh ", "Eh E", "Eh EN"], "Eh", ["", "Eh", "", ""]),
        (Kind.SEQ2SEQ, ["Well do n", "Well do n'", "Well don't"], "Well don't", ["Well", "", " don't"]),
        (None, ["ab", "ac", "acd"], "acd", ["", "a", "c", "d"]),
        (None, [[1], [1, 2]], [1, 2], [None, None]),
    ],
)
def test_text_waits_until_it_is_final(kind, drafts, final, expected):
    assert stream(kind, drafts, final, generate={"stop": " END"}) == expected


def test_characters_of_byte_tokens_wait_for_the_end_of_their_run(tmp_path):
    save_tiny(tmp_path)
    tokenizer = Tokenizer(models.BPE({**{f"<0x{i:02X}>": i for i in range(256)}, "a": 256}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    codec, tokens = Text(settings_for(tmp_path)), np.array([*"é".encode(), 256, *"日本".encode()[:-1]])
    drafts = [codec.decode(codec.settled(tokens[: end + 1])) for end in range(len(tokens))]
    assert "".join(stream(Kind.CAUSAL, drafts, codec.decode(tokens))) == codec.decode(tokens) == "éa" + "\ufffd" * 5
