"""Whisper gives each window what transformers gives it alone, and cuts and joins audio of any length."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from audio_files import write_audio
from hf.encoder_helpers import WORDS, load, make_varied, random_model, run_in_process
from hf.language_helpers import settings_for
from tokenizers import Tokenizer, decoders, models

from stepline import Pipeline, Stage
from stepline.api.results import Result
from stepline.errors import QueryError
from stepline.serve.backend import Remote
from stepline.workers.errors import ModelError
from stepline.workers.hf.seq2seq.scheduler import Attempt, Decoded
from stepline.workers.hf.whisper.attempts import transcribe
from stepline.workers.hf.whisper.codec import SpeechCodec, _windows_after_silences, windows
from stepline.workers.hf.whisper.options import Speech
from stepline.workers.hf.whisper.reference import PlainWhisper
from stepline.workers.hf.whisper.stage import features

SPECIAL = [f"<|{name}|>" for name in "endoftext start en de fr translate transcribe nospeech notimestamps".split()]  # noqa: SIM905
END, START, EN, DE, FR, TRANSLATE, TRANSCRIBE, _, NO_TIMESTAMPS, TIME = range(len(WORDS), len(WORDS) + 10)
FRAMES = 200  # A window is two seconds long.
NO_RETRIES = {"generation_config": {"compression_ratio_threshold": None}}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"d_model": 32, "max_source_positions": FRAMES // 2, "max_target_positions": 48, "init_std": 0.4}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 48}
    tokens = {"vocab_size": TIME + FRAMES // 2 + 1, "eos_token_id": END, "pad_token_id": END, "bos_token_id": END}
    tokens |= {"decoder_start_token_id": START, "begin_suppress_tokens": [END], "tie_word_embeddings": False}
    model = random_model(transformers.AutoModelForSpeechSeq2Seq, "whisper", **sizes, **tokens)
    make_varied(model, torch.cat([features(model.config, torch.tensor(sound(seed))) for seed in range(8)]), END)
    model.proj_out.weight[TIME:] /= 3
    model.generation_config = transformers.GenerationConfig(
        **{key: tokens[key] for key in ("eos_token_id", "pad_token_id", "decoder_start_token_id")},
        max_length=48,
        begin_suppress_tokens=[END],
        suppress_tokens=[3, 4, *range(START, NO_TIMESTAMPS)],
        lang_to_id={"<|en|>": EN, "<|de|>": DE, "<|fr|>": FR},
        task_to_id={"transcribe": TRANSCRIBE, "translate": TRANSLATE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        max_initial_timestamp_index=10,
        is_multilingual=True,
    )
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*(f" {w}" for w in WORDS), *SPECIAL])}))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder, model


def sound(seed, seconds=None):
    """A few tones, in frames."""
    draw = np.random.default_rng(seed)
    time = np.arange(160 * int(100 * (seconds or draw.uniform(0.3, 2)))) / 16000
    waves = (np.sin(draw.uniform(500, 20000) * time) * (1.2 + np.sin(draw.uniform(0, 30) * time)) for _ in range(4))
    return (sum(waves) / 10).astype(np.float32).reshape(-1, 160)


def plain(folder, queries, **keys):
    loop, results, attempts = PlainWhisper(settings_for(folder, **keys), 0, torch.device("cpu")), [], []
    for frames, steps in queries:
        results.append((list(map(int, loop.outputs([torch.tensor(frames)], 0, {}, steps))), loop.truncated))
        attempts.append(loop._attempts)
    return results, attempts


@pytest.mark.parametrize("keys", [{}, {"beams": 3, "language": "German", "task": "translate"}])
def test_windows_equal_transformers_own_transcription(keys, whisper, device):
    (folder, model), queries = whisper, [(sound(seed), 8 + 3 * seed) for seed in range(6)]
    found = run_in_process(load(folder, device, generate=keys, args=NO_RETRIES)[0], queries)
    options = {
        "num_beams": keys.get("beams", 1),
        "language": keys.get("language"),
        "task": keys.get("task", "transcribe"),
    }
    for (frames, steps), (tokens, _) in zip(queries, found, strict=True):
        given = features(model.config, torch.tensor(frames))
        whole = model.generate(given, max_new_tokens=steps, force_unique_generate_call=True, **options)
        assert tokens == [token for token in whole[0, 4:].tolist() if token != END]
    assert len({tuple(tokens[:4]) for tokens, _ in found}) > 3


@pytest.mark.parametrize("beams", [1, 2])
def test_timestamps_languages_and_retries_equal_the_plain_loop(beams, whisper, device):
    queries = [(sound(seed, 2), 24) for seed in range(5)] + [(sound(0)[:0], 9)]
    args = {"generation_config": {"compression_ratio_threshold": 1.15}}
    keys = {"generate": {"timestamps": True, "beams": beams}, "args": args}
    expected, attempts = plain(whisper[0], queries, **keys)
    assert run_in_process(load(whisper[0], device, **keys)[0], queries) == expected
    assert max(attempts) > 1 and expected[-1] == ([], False)
    assert all(EN <= tokens[0] <= FR and TIME <= tokens[1] <= TIME + 10 for tokens, _ in expected[:-1])


def drive(answers, frames=3000, max_steps=100, **changes):
    speech = replace(Speech({"de": DE}, END, NO_TIMESTAMPS, False, None, frozenset([7]), 2.0, 0.6, -1.0), **changes)
    attempts, asked = transcribe(speech, frames, max_steps), []
    with pytest.raises(StopIteration) as end:
        asked.append(next(attempts))
        for tokens, *notes in answers:
            asked.append(attempts.send(Decoded([START, DE], tokens, len(tokens) == max_steps, notes or [0, 0])))
    return asked, *end.value.value


def test_a_window_that_loops_is_tried_again_and_one_without_speech_gives_nothing():
    loop, words = [1, 2] * 50, list(range(40))
    assert drive([[loop], [loop], [words]]) == ([Attempt(100, 0, retry) for retry in range(3)], words, False)
    assert drive([[loop[:60]], *[[loop[:58]]] * 5])[1:] == (loop[:60], False)
    assert drive([[loop], *[[loop[:58]]] * 5])[1:] == (loop[:58], False)
    assert drive([[words, -50, 0.9]])[1] == drive([[[7], -0.1, 0.9]])[1] == []
    assert drive([[words, -30, 0.9]])[1] == drive([[words, -50, 0.5]])[1] == words
    assert (drive([[[7], -4, 0.5]])[1], drive([[[7], -0.8, 0.7]])[1]) == ([], [7])


def test_speech_that_repeats_with_changes_is_no_loop_unless_it_never_ends():
    drill, words = [token for word in range(20, 26) for token in (*range(12), word)], list(range(40))
    assert drive([[drill]]) == ([Attempt(100, 0, 0)], drill, False)
    assert drive([[drill], [words]], max_steps=len(drill))[1] == words
    stuck = [token for time in range(5) for token in (TIME + time, *range(12), TIME + time + 1)]
    assert drive([[stuck], [words]], timestamps=True)[0][1].retry == 1


@pytest.mark.parametrize("notes", [(-6, 0.5), (-0.1, 0.9)])
def test_a_lone_word_is_kept_unless_whisper_makes_that_word_of_noise(notes):
    assert [drive([[tokens, *notes]])[1] for tokens in ([7], [8], [8, 7])] == [[], [8], [8, 7]]
    assert drive([[[TIME, 7, TIME + 9], *notes]], timestamps=True)[1] == []


def test_a_window_that_stops_in_an_open_segment_goes_on_from_there():
    answers = [[[TIME, 1, TIME + 500, TIME + 510, 2]], [[TIME + 5, 2, 3, TIME + 80]]]
    asked, tokens, _ = drive(answers, timestamps=True)
    assert asked == [Attempt(100), Attempt(97, 1000)]
    assert tokens == [DE, TIME, 1, TIME + 500, TIME + 505, 2, 3, TIME + 580]
    assert drive(answers[:1], frames=1020, timestamps=True)[1] == [DE, *answers[0][0]]


def test_windows_cover_the_audio_and_end_in_pauses():
    draw = np.random.default_rng(0)
    power = draw.uniform(0.005, 0.01, 60000)
    for start in range(0, len(power), 700):
        power[start : start + 40] = 1e-6
    cuts = list(windows(power, 3000))
    assert [start for start, _ in cuts] == [0, *(end for _, end in cuts[:-1])] and cuts[-1][1] == len(power)
    assert all(2300 < end - start <= 3000 and 10 <= end % 700 <= 30 for start, end in cuts[:-1])
    assert [end - start for start, end in windows(np.ones(7000), 3000)] == [2985, 2985, 1030]
    assert list(windows(np.ones(3001), 3000)) == [(0, 2686), (2686, 3001)]


@pytest.mark.parametrize("hiss", [0, 0.005])
@pytest.mark.parametrize(
    ("spoken", "expected"),
    [
        ([(0, 5), (40, 50)], [0, 39.7]),
        ([(27, 30)], [26.7]),
        ([(0, 2), (6, 8), (14, 16), (95, 96)], [0, 13.7, 94.7]),
    ],
)
def test_speech_after_a_long_silence_starts_a_window_and_wavering_noise_gets_none(spoken, expected, hiss, whisper):
    codec = SpeechCodec(settings_for(whisper[0]))
    codec._frames = 3000
    audio = np.random.default_rng(0).standard_normal(16000 * spoken[-1][1]) * hiss
    audio *= 1.5 + 0.6 * np.sin(np.arange(len(audio)) / 9000)
    for start, end in spoken:
        audio[16000 * start : 16000 * end] += sound(0, end - start).ravel()
    assert [part.note[0] for part in codec.encode(audio).parts if len(part.steps)] == expected


def test_a_click_in_a_silence_starts_no_window():
    power = np.r_[np.ones(200), np.zeros(1000), 1, np.zeros(999), np.ones(200)]
    assert list(_windows_after_silences(power, 3000)) == [(0, 2170), (2170, 2400)]


def test_faint_speech_after_a_silence_starts_a_window_and_a_breath_before_loud_speech_does_not_split_it():
    loud, silence, faint = np.ones(200), np.zeros(700), np.tile(np.r_[np.ones(30), np.zeros(10)], 10) / 10**5
    power = np.r_[loud, silence, faint, silence, faint[:40], loud]
    assert [start for start, _ in _windows_after_silences(power, 3000)] == [0, 870, 1970]


def test_speech_far_fainter_than_the_rest_is_still_heard(whisper):
    audio = np.concatenate([sound(0, 2), sound(0, 8) * (np.arange(800) % 50 < 25)[:, None] / 300, sound(0, 2)]).ravel()
    assert sum(len(part.steps) for part in SpeechCodec(settings_for(whisper[0])).encode(audio).parts) == 1200


def test_windows_are_joined_by_a_space_except_within_chinese_and_japanese(whisper):
    texts = [" One.", "", "สวัสดี", " Two.", "你好,", "「世界」", "3"]
    plain, timed = (SpeechCodec(settings_for(whisper[0], generate={"timestamps": each})) for each in (False, True))
    values = [{"text": text, "language": "en", "segments": []} for text in texts]
    assert plain.join(texts) == timed.join(values)["text"] == "One. สวัสดี Two. 你好,「世界」 3"


def test_segments_are_placed_in_the_whole_audio(whisper):
    codec = SpeechCodec(settings_for(whisper[0], generate={"timestamps": True}))
    tokens = [[FR, TIME + 5, 1, TIME + 20, TIME + 25, 2, TIME + 99], [], [DE, TIME, 5, 6, 7]]
    spans = (0.0, 1.5), (1.5, 3.0), (3.0, 4.25)
    segments = [(0.1, 0.4, "w1"), (0.5, 1.5, "w2"), (3.0, 4.25, "w5 w6 w7")]
    assert codec.join([codec.decode(torch.tensor(each), span) for each, span in zip(tokens, spans, strict=True)]) == {
        "text": "w1 w2 w5 w6 w7",
        "language": "de",
        "segments": [dict(zip(("start", "end", "text"), each, strict=True)) for each in segments],
    }


def test_audio_is_taken_in_the_forms_that_people_have(whisper):
    codec, samples = SpeechCodec(settings_for(whisper[0])), np.sin(np.arange(8000, dtype=np.float32) / 5) / 2
    doubled = np.sin(np.arange(16000) / 10) / 2
    forms = samples.tolist(), torch.tensor(samples), np.stack([samples] * 2), (samples * 2**15).astype(np.int16)
    forms += np.stack([samples, -samples], 1), (samples * 2**15).astype(">i2")
    for form in (*forms, (doubled, 32000), [doubled.tolist(), 32000], {"array": doubled, "sampling_rate": 32000}):
        (part,) = codec.encode(form).parts
        np.testing.assert_allclose(part.steps.ravel()[50:-50], samples[50:-50], atol=1e-3)
    bad = [([0, 900, -700], "as floats or int16"), ((samples, 0), "not 0"), ([np.nan], "NaN"), (None, "NoneType")]
    for form, cause in (*bad, (samples * 2**15, "between -1 and 1")):
        with pytest.raises(ValueError, match=cause):
            codec.encode(form)


def test_steady_noise_is_not_given_to_the_model_unless_something_rises_above_it(whisper):
    codec, time = SpeechCodec(settings_for(whisper[0])), np.arange(32000) / 16000
    hiss, hum = np.random.default_rng(0).standard_normal(32000) / 100, np.sin(2 * np.pi * 60 * time) / 2
    word = np.sin(2 * np.pi * 1500 * time) * (abs(time - 1) < 0.1) / 100
    for noise in (0 * hiss, hiss, hum, hiss + hum):
        assert [len(codec.encode(audio).parts[0].steps) for audio in (noise, noise + word)] == [0, FRAMES]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"generate": {"language": "xx"}}, "no language 'xx'; it knows de, en, fr"),
        ({"generate": {"temperature": 0.5}}, "samples only to try a window again"),
        ({"generate": {"source_language": "de"}}, "source_language cannot be"),
        ({"generate": {"max_steps": 45}}, "room for 1 to 44"),
        ({"prompt": "Say {input}"}, "takes audio"),
    ],
)
def test_what_cannot_apply_is_refused(keys, cause, whisper):
    with pytest.raises(ModelError, match=cause):
        load(whisper[0], **keys)


def test_a_pipeline_transcribes_long_audio_window_by_window(whisper, device, tmp_path):
    pieces, pause = [sound(seed, 1.4) for seed in range(4)], np.zeros((30, 160), np.float32)
    audio = np.concatenate([each for piece in pieces for each in (piece, pause)]).ravel()
    keys = {"generate": {"max_steps": 10}, "args": NO_RETRIES}
    cut = [part.steps for part in SpeechCodec(settings_for(whisper[0])).encode(audio).parts]
    texts = [
        " ".join(WORDS[t] for t in tokens if t < END)
        for tokens, _ in plain(whisper[0], [(c, 10) for c in cut], **keys)[0]
    ]
    assert len(cut) == 4 and all(texts)

    silence = write_audio(tmp_path / "silence.wav", np.zeros(48000 * 5, np.float32))
    with Pipeline([Stage(f"hf:{whisper[0]}", device=device, slots=3, **keys)], tf32=False) as pipe:
        absent = pipe.submit(str(tmp_path / "absent.wav"))
        futures = [pipe.submit(value) for value in (audio, str(silence), (cut[2].ravel(), 16000), [])]
        assert [future.result() for future in futures] == [" ".join(texts), "", texts[2], ""]
        with pytest.raises(QueryError, match=r"cannot read .*absent\.wav"):
            absent.result()

        served = Remote(str(silence), 0)
        answer = Result(pipe._thread, served)
        pipe._thread.submit(served)
        with pytest.raises(QueryError, match="a client may not name a file on the server"):
            answer.result()
