"""With OpenAI's client, on a fleet whose node starts the models."""

import io
import json
import wave

import openai
import pytest

from bench.chaos.media import run_media, steady_voice
from bench.speech import words_in
from tests.cli.node.support import node

TEXT = "The children walked along the river to school. It was a fine morning."


def as_wav(pcm):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 24000, 0, "NONE", ""))
        file.writeframes(pcm)
    return buffer.getvalue()


def test_whisper_writes_down_what_piper_said_in_each_format_and_the_key_is_charged_for_both(team):
    gateway, _ = team.stack.gateway(auth=True), node(team, dtype="auto")
    team.command("models", "add", str(steady_voice(team.stack.folder)), name="tts-1", replicas=1, wait=False)
    team.command("models", "add", "openai/whisper-base", name="whisper-1", replicas=1)
    client, seconds = team.client(gateway, team.key("ada", gateway)), 0
    for form in ("mp3", "opus", "aac", "flac", "wav", "pcm"):
        sound = client.audio.speech.create(model="tts-1", voice="alloy", input=TEXT, response_format=form).content
        heard = client.audio.transcriptions.create(model="whisper-1", file=as_wav(sound) if form == "pcm" else sound)
        assert words_in(heard.text) == words_in(TEXT), form
        seconds += heard.usage.seconds
    rows = {row["model"]: row for row in json.loads(team.command("usage", json=True))}
    assert (rows["tts-1"]["characters"], rows["whisper-1"]["audio_seconds"]) == (6 * len(TEXT), seconds)
    with pytest.raises(openai.BadRequestError, match="send it requests at /v1/audio/speech"):
        client.chat.completions.create(model="tts-1", messages=[{"role": "user", "content": "Hello"}])


def test_each_kind_survives_the_loss_of_its_worker_and_of_redis_at_once(tmp_path):
    assert run_media(tmp_path, ["Its worker is killed, and Redis restarts empty"]) == []
