"""Transcribe up to 30 seconds of English speech: `python whisper.py speech.wav`.

The file must be 16-bit mono at 16 kHz. Needs `pip install transformers`.
"""

import sys
import wave

import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

NAME = "openai/whisper-tiny"
RATE = 16000

with wave.open(sys.argv[1]) as file:
    if (file.getsampwidth(), file.getnchannels(), file.getframerate()) != (2, 1, RATE):
        sys.exit("the file must be 16-bit mono at 16 kHz")
    samples = torch.frombuffer(bytearray(file.readframes(30 * RATE)), dtype=torch.int16) / 2**15

processor = AutoProcessor.from_pretrained(NAME)
model = WhisperForConditionalGeneration.from_pretrained(NAME)

# generate() calls the encoder once, and then forward() for each token.
for module in model.get_encoder(), model:
    module.forward = torch.compile(module.forward, backend="balun", options={"strict": True})

features = processor(samples.numpy(), sampling_rate=RATE, return_tensors="pt").input_features
print(processor.decode(model.generate(features, language="en")[0], skip_special_tokens=True))
