"""The engine's batches, its resumption and its signs of life, with a stand-in for the model."""

import math
import threading
import time
from contextlib import contextmanager

import pytest

from bench.harness.processes import wait_until
from bench.speech import joined, say, silence
from shared.blobs import Blob
from shared.chunks import merge
from shared.media.transcription import Segment, TranscribeJob, passages_in
from shared.models.spec import Defaults
from worker.engine.protocol import EngineInfo, Request
from worker.media.transcription.engine import TranscriptionEngine
from worker.media.transcription.whisper import Heard


class Echo:
    """It writes down where each window starts."""

    def __init__(self, work=lambda: None, cpu_seconds=1.0):
        self.languages, self.batches, self.cpu_seconds, self._work = ["en"], [], cpu_seconds, work

    def language_codes(self, given):
        return []

    def prompt_tokens(self, prompt):
        return []

    def hear(self, batch):
        self.batches.append(batch)
        self._work()
        return [Heard([Segment(0, 0, 0, f" {item.window.start}", [1], 0, 0, 0, 0)], []) for item in batch]


@pytest.fixture(scope="module")
def speech():
    return joined(*[say("Good morning to you."), silence(29.3)] * 5)


def engine_with(whisper, speech, count=1, delivered=()):
    engine = TranscriptionEngine(whisper, EngineInfo("", "", "cpu", "", 0, 0), Defaults(), 600, 1, 4)
    job = TranscribeJob(model="m", dialect="d", created=0, seed=0, file=Blob.of(speech.wav))
    for number in range(count):
        engine.add(Request(number, [], media=engine.admit(job).after(list(delivered))))
    return engine


def deltas_of(engine, count=1):
    deltas = []
    while sum(bool(delta.finish_reason) for delta in deltas) < count:
        deltas += [output.media for output in engine.step()]
    return deltas


@contextmanager
def stepping(engine):
    thread = threading.Thread(target=deltas_of, args=(engine,), daemon=True)
    thread.start()
    yield
    thread.join()


def stands_still(engine):
    before = engine.progress
    time.sleep(0.8)  # That nothing happens can only be seen over some time.
    return engine.progress == before


def test_a_takeover_at_any_point_gives_the_same_passages_and_counts_each_second_once(speech):
    deltas = deltas_of(engine_with(Echo(), speech))
    (whole,) = merge(deltas)
    assert len(whole.text.split()) == 5
    assert whole.units == {"audio_seconds": math.ceil(speech.seconds)}
    assert passages_in(whole.parts)[-1].end == pytest.approx(speech.seconds, abs=0.01)
    for count in range(1, len(deltas)):
        assert deltas_of(engine_with(Echo(), speech, delivered=merge(deltas[:count]))) == deltas[count:]


def test_a_takeover_keeps_the_language_that_was_detected(speech):
    def hearing(language, delivered=()):
        def detect():
            for item in whisper.batches[-1]:
                if item.detects_language:
                    item.options.language.set_result(language)

        whisper = Echo(detect)
        whisper.languages = ["de", "en"]
        return deltas_of(engine_with(whisper, speech, delivered=delivered))

    (rest,) = merge(hearing("en", delivered=hearing("de")[:1]))
    assert {passage.language for passage in passages_in(rest.parts)} == {"de"}


def test_windows_are_batched_within_a_request_and_across_requests(speech):
    def wait_for_read_ahead():
        wait_until(lambda: not engine._wanting_windows())

    for count in (1, 2):
        engine = engine_with(whisper := Echo(wait_for_read_ahead), speech, count)
        deltas_of(engine, count)
        largest = max(whisper.batches, key=len)
        assert (len(largest), len({id(item.options) for item in largest})) == (4, count)


@pytest.mark.parametrize(
    ("spins", "cpu_seconds", "is_hung"), [(True, 1, False), (False, 1, True), (True, 0.0001, True)]
)
def test_a_long_batch_shows_progress_unless_it_is_stuck_or_spins_for_ever(spins, cpu_seconds, is_hung):
    release = threading.Event()

    def work():
        while not release.wait(0 if spins else None):
            pass

    engine = engine_with(whisper := Echo(work, cpu_seconds), say("Good morning."))
    with stepping(engine):
        try:
            wait_until(lambda: whisper.batches)
            if is_hung:
                assert wait_until(lambda: stands_still(engine), timeout=10)
            else:
                assert not any(stands_still(engine) for _ in range(2))
        finally:
            release.set()
