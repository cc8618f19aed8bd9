"""transformers' text-to-speech models."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForTextToWaveform, AutoProcessor, AutoTokenizer, BatchFeature, TextToAudioPipeline

from shared.errors import FatalError, brief
from shared.media.speech import Voices
from worker.engine.files import read_json
from worker.engine.options import EngineOptions
from worker.engine.protocol import EngineInfo
from worker.media.speech.encoders import Waveform

_ONE_VOICE = Voices(["default"], "default")
_BARKS_USUAL_VOICE = "v2/en_speaker_6"


class _Checkpoint:
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        if options.threads:
            torch.set_num_threads(options.threads)
        device = options.device if options.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        dtype = "float32" if options.dtype == "auto" else options.dtype
        try:
            model = AutoModelForTextToWaveform.from_pretrained(folder, dtype=dtype, use_kernels=False)
            self._model = model.to(device).eval()
            self._tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
        except (AssertionError, ImportError, OSError, RuntimeError, ValueError) as error:
            raise FatalError(f"The model cannot be loaded on {device}: {brief(error)}.") from error
        self.info = EngineInfo("speech", "transformers", device, dtype, 0, 0, task="speak")
        self.progress = 0
        for module in self._model.modules():
            module.register_forward_hook(self._note_progress)

    def _note_progress(self, *_: object) -> None:
        self.progress += 1


class Bark(_Checkpoint):
    """Its voices are the presets in its folder. Its own processor would fetch them from another repository."""

    # It says at most 15 seconds at once.
    longest_sentence = 180

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        super().__init__(folder, options)
        self.sample_rate = int(self._model.generation_config.sample_rate)
        index = folder / "speaker_embeddings_path.json"
        self._presets = {
            name: {prompt: folder / file for prompt, file in files.items()}
            for name, files in (read_json(index) if index.is_file() else {}).items()
            if isinstance(files, dict) and all((folder / file).is_file() for file in files.values())
        }
        self.voices = _ONE_VOICE
        if names := sorted(self._presets):
            self.voices = Voices(names, _BARKS_USUAL_VOICE if _BARKS_USUAL_VOICE in names else names[0])

    def speak(self, sentence: str, speaker_id: int, seed: int) -> Waveform:
        length = self._model.generation_config.semantic_config["max_input_semantic_length"]
        tokens = self._tokenizer(
            [sentence], padding="max_length", truncation=True, max_length=length, add_special_tokens=False
        )
        inputs: dict[str, Any] = {
            name: torch.tensor(tokens[name], device=self._model.device) for name in ("input_ids", "attention_mask")
        }
        if preset := self._presets.get(self.voices.names[speaker_id]):
            prompts = {prompt: np.load(file) for prompt, file in preset.items()}
            inputs["history_prompt"] = BatchFeature(prompts, tensor_type="pt").to(self._model.device)
        torch.manual_seed(seed)
        with torch.inference_mode():
            return np.asarray(self._model.generate(**inputs)[0].float().cpu(), np.float32)


class Pipeline(_Checkpoint):
    """Any model that transformers' own pipeline runs with nothing but a text."""

    longest_sentence = 250

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        super().__init__(folder, options)
        config = self._model.config
        processor = AutoProcessor.from_pretrained(folder) if self._model.can_generate() else None
        self._pipeline = TextToAudioPipeline(
            self._model, tokenizer=self._tokenizer, processor=processor, device=self._model.device
        )
        self.sample_rate = int(self._pipeline.sampling_rate or getattr(config.vocoder_config, "sampling_rate", 22_050))
        names = [str(number) for number in range(config.num_speakers if config.model_type == "vits" else 1)]
        self.voices = Voices(names, "0") if names[1:] else _ONE_VOICE

    def speak(self, sentence: str, speaker_id: int, seed: int) -> Waveform:
        if not self._tokenizer(sentence, add_special_tokens=False)["input_ids"]:  # It drops letters that it lacks.
            return np.zeros(0, np.float32)
        torch.manual_seed(seed)
        speaker: dict[str, Any] = {"speaker_id": speaker_id} if self.voices.names[1:] else {}
        return np.asarray(self._pipeline(sentence, forward_params=speaker)["audio"], np.float32).reshape(-1)
