"""Shows which part of a recording makes Whisper prefer one transcript to another.

speech.wav was synthesized with Piper's voice en_US-ljspeech-medium.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.io import wavfile
from transformers import pipeline

import unifiedig as uig

rate, samples = wavfile.read(Path(__file__).with_name("speech.wav"))
waveform = samples.astype(np.float32) / 2**15

recognizer = pipeline("automatic-speech-recognition", "openai/whisper-tiny", generate_kwargs={"language": "english"})
clip = {"raw": waveform, "sampling_rate": rate}
explanation = uig.Explainer(recognizer)(clip, target=" The train leaves at 7", versus=" The train leaves at 11")
frames = explanation.to_frame()
print(frames.nlargest(5, "attribution")[["start", "end", "attribution"]].round(2).to_string(index=False))

frames = frames[:-1]  # The last entry is the padding to 30 seconds.
figure, (top, bottom) = plt.subplots(2, figsize=(8, 3.2), sharex=True, layout="constrained")
top.plot(np.arange(len(waveform)) / rate, waveform, color="dimgrey", linewidth=0.4)
top.set_title('Why Whisper hears "The train leaves at 7" and not "at 11"', fontsize="medium", color="dimgrey")
top.set_ylabel("waveform")
colors = np.where(frames.attribution > 0, "tab:red", "tab:blue")
bottom.bar(frames.start, frames.attribution, frames.end - frames.start, align="edge", color=colors)
bottom.set(xlabel="seconds", ylabel="log odds")
for axes in top, bottom:
    axes.spines[["top", "right"]].set_visible(False)

output = Path("output")
output.mkdir(exist_ok=True)
figure.savefig(output / "speech.png", dpi=130)
