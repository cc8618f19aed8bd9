"""A Piper voice. piper-tts is under the GPL, so this is the only module that imports it, and only for such a voice."""

import logging
import re
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from piper import PiperConfig, PiperVoice, SynthesisConfig

from shared.errors import FatalError, brief
from shared.media.speech import Voices
from worker.engine.files import read_json
from worker.engine.options import EngineOptions
from worker.engine.protocol import EngineInfo
from worker.loading.checkpoint import voice_config
from worker.media.speech.encoders import Waveform

# A run's memory grows with the square of its phonemes, and a short text can have many, as a row of digits does.
_MOST_PHONEMES = 400
# ONNX Runtime reports nothing from inside a run, so one counts as getting further for this many seconds.
_LONGEST_RUN = 120
# Piper would read what stands in double brackets as phonemes.
_DOUBLED_BRACKET = re.compile(r"([\[\]])\1+")


class Piper:
    longest_sentence = 300

    def __init__(self, path: Path, options: EngineOptions) -> None:
        if options.device not in ("auto", "cpu"):
            raise FatalError("A Piper voice runs on the CPU; leave --device out.")
        try:
            config = PiperConfig.from_dict(read_json(voice_config(path)))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FatalError(f"{voice_config(path).name} is not a Piper voice's config: {error!r}.") from error
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = options.threads or 0
        # Its threads would go on spinning after a run, on cores that the sound needs on its way to the client.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            session = onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no base class of their own.
            raise FatalError(f"{path.name} cannot be read as an ONNX model: {brief(error)}.") from error
        logging.getLogger("piper").setLevel(logging.ERROR)  # It would log users' text, and each phoneme that it lacks.
        self._voice = PiperVoice(session, config, download_dir=options.cache_dir)
        self.info = EngineInfo("speech", "piper", "cpu", "float32", 0, 0, task="speak")
        self.sample_rate = config.sample_rate
        named = {number: name for name, number in config.speaker_id_map.items()}
        names = [named.get(number, str(number)) for number in range(config.num_speakers)]
        self.voices = Voices(names, names[config.default_speaker_id]) if names[1:] else Voices([path.stem], path.stem)
        self._run_began = time.monotonic()

    @property
    def progress(self) -> int:
        return int(min(time.monotonic(), self._run_began + _LONGEST_RUN) * 1000)

    def speak(self, sentence: str, speaker_id: int, seed: int) -> Waveform:
        """The graph draws its own noise, which no seed reaches."""
        self._run_began = time.monotonic()
        pieces = [np.zeros(0, np.float32)]
        for phonemes in self._voice.phonemize(_DOUBLED_BRACKET.sub(r"\1", sentence)):
            pieces += [self._run(some, speaker_id) for some in _in_runs(phonemes)]
        return np.concatenate(pieces)

    def _run(self, phonemes: list[str], speaker_id: int) -> Waveform:
        self._run_began = time.monotonic()
        made = self._voice.phoneme_ids_to_audio(self._voice.phonemes_to_ids(phonemes), SynthesisConfig(speaker_id))
        waveform = np.asarray(made, np.float32).reshape(-1)
        # As loud as Piper makes it, but near silence is not blown up into noise.
        return waveform / max(float(np.abs(waveform).max()), 0.1)


def _in_runs(phonemes: list[str]) -> Iterator[list[str]]:
    while len(phonemes) > _MOST_PHONEMES:
        cut = next((end for end in range(_MOST_PHONEMES, 0, -1) if phonemes[end - 1] == " "), _MOST_PHONEMES)
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    if phonemes:
        yield phonemes
