"""Turns a WAV file into text with Whisper, 30 seconds at a time. The decoder's KV cache is a state.

pip install . soundfile soxr "tokenizers<1"
python -m venv exporter    # of its own, since optimum needs an older transformers
exporter/bin/pip install "optimum[onnxruntime]" "transformers<5"
exporter/bin/optimum-cli export onnx -m openai/whisper-tiny --task automatic-speech-recognition-with-past whisper
python examples/transcribe.py whisper speech.wav [LANGUAGE]
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
from tokenizers import Tokenizer

import lahar

RATE, WINDOW, HOP, CHUNK, LONGEST_TEXT = 16_000, 400, 160, 30 * 16_000, 440


def read(path):
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(1), rate, RATE)


def log_mel(samples, bands):
    """Of one chunk, as Whisper was trained on. Slaney's mel scale is linear up to 1 kHz, and logarithmic from there."""
    padded = np.pad(np.pad(samples, (0, CHUNK - len(samples))), WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:CHUNK:HOP]
    power = abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    hertz, triples = np.fft.rfftfreq(WINDOW, 1 / RATE), zip(edges, edges[1:], edges[2:], strict=False)
    filters = [np.interp(hertz, [low, top, high], [0, 2 / (high - low), 0]) for low, top, high in triples]
    levels = np.log10(np.maximum(filters @ power.T, 1e-10))
    return np.float32(np.maximum(levels, levels.max() - 8) / 4 + 1)


def decode(decoder, heard, prompt, end):
    """Yields the likeliest tokens."""
    with decoder.state() as state:
        for step in range(LONGEST_TEXT):
            feeds = {"input_ids": [prompt], "encoder_hidden_states": heard, "use_cache_branch": [step > 0]}
            logits = decoder.run(feeds, state=state)["logits"]
            if (prompt := [int(logits[0, -1, : end + 1].argmax())]) == [end]:
                return
            yield prompt[0]


def transcribe(folder, samples, language="en"):
    """Yields each chunk's text."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = "endoftext", "startoftranscript", language, "transcribe", "notimestamps"
    end, *prompt = (tokenizer.token_to_id(f"<|{word}|>") for word in words)
    if None in prompt:
        sys.exit(f"this model has no language {language!r}")
    with (
        lahar.Runner(lahar.load(folder / "encoder_model.onnx")) as encoder,
        encoder.load(lahar.load(folder / "decoder_model_merged.onnx")) as decoder,
    ):
        for start in range(0, len(samples), CHUNK):
            features = log_mel(samples[start : start + CHUNK], encoder.graph.inputs["input_features"].shape[1])
            with encoder.scope():
                heard = encoder.run({"input_features": features[None]}, keep=["last_hidden_state"])["last_hidden_state"]
                text = tokenizer.decode(list(decode(decoder, heard, prompt, end)))
            yield text.strip()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    for line in transcribe(Path(sys.argv[1]), read(sys.argv[2]), *sys.argv[3:]):
        print(line)
