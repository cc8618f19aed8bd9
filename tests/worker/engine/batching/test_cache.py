"""What the prefix cache promises to a model with recurrent state or sliding windows, and what they may hold."""

import random

import pytest

from tests.worker.engine.batching.support import StepFailedError, engine_with, next_token, with_images
from tests.worker.engine.support import generate, run, tokens_of
from worker.engine.batching.speculation import PromptLookup
from worker.engine.protocol import Request

PAGE, WINDOW = 16, 64
KINDS = {"states": {"states": 64}, "windows": {"window": WINDOW, "window_pages": 100}}
either_kind = pytest.mark.parametrize("kind", KINDS)


def engine_of(kind, num_pages=400, budget=64, **more):
    return engine_with(num_pages, budget, page_size=PAGE, **KINDS[kind] | more)


def text(length, seed):
    return random.Random(seed).choices(range(3), k=length)


def ask(engine, prompt, length=1):
    """How many tokens came from the cache, and the reply."""
    [outputs] = run(engine, [Request(0, prompt)], length)
    return outputs[0].cached_tokens, tokens_of(outputs)[:length]


def whole_pages(count):
    return count // PAGE * PAGE


@either_kind
@pytest.mark.parametrize("more", [{}, {"spare_rows": 8}, {"is_asynchronous": True}], ids=["plain", "drafts", "ahead"])
def test_a_chats_next_turn_starts_at_the_last_page_of_the_reply(kind, more):
    engine, _ = engine_of(kind, **more)
    chat, shares = [], []
    for turn in range(8):
        reusable = len(chat)
        chat += text(50 + turn, seed=turn)
        cached, reply = ask(engine, chat, 48)
        chat += reply
        # The reply's last token was never fed back, and the drafts that were accepted with it are in no shared page.
        assert cached >= whole_pages(max(reusable - 1 - more.get("spare_rows", 0), 0))
        shares.append((cached, reusable))
    cached, reusable = map(sum, zip(*shares, strict=True))
    assert cached >= 0.97 * reusable


@either_kind
def test_a_next_turn_hits_though_the_end_of_the_reply_was_changed(kind):
    engine, _ = engine_of(kind)
    prompt = text(100, seed=0)
    _, reply = ask(engine, prompt, 221)
    assert ask(engine, [*prompt, *reply[:-3], (reply[-3] + 1) % 3, *text(30, seed=1)])[0] == 304


@either_kind
@pytest.mark.parametrize("length", [300, 304, 307, 308])
def test_a_next_turn_hits_though_the_template_drops_the_end_of_the_prompt_and_a_long_reply(kind, length):
    engine, _ = engine_of(kind, **{"states": {"states": 8}, "windows": {"window_pages": 36}}[kind])
    kept = text(length - 4, seed=0)
    ask(engine, [*kept, 0, 0, 0, 0], 450)
    assert ask(engine, [*kept, 1, *text(40, seed=1)])[0] == whole_pages(len(kept))


def test_long_drafts_do_not_evict_the_snapshot_that_the_next_turn_needs(monkeypatch):
    monkeypatch.setattr(PromptLookup, "propose", lambda _, tokens, limit: [0] * limit)
    engine, model = engine_of("states", states=8, spare_rows=16)
    kept = text(300, seed=0)
    ask(engine, [*kept, 0, 0, 0, 0], 100)
    assert max(model.step_sizes[-10:]) > 2
    assert ask(engine, [*kept, 1, *text(40, seed=1)])[0] == whole_pages(len(kept))


@either_kind
@pytest.mark.parametrize(("system", "user"), [(70, 30), (500, 20), (700, 400)])
def test_a_shared_system_prompt_hits_on_its_second_use_and_wholly_on_its_third(kind, system, user):
    engine, _ = engine_of(kind)
    first, second, third = (ask(engine, [*text(system, seed=9), n, *text(user, seed=n)])[0] for n in range(3))
    assert (first, third) == (0, whole_pages(system))
    assert second >= system * (0.8 if kind == "states" or user < WINDOW else 0.25)


@either_kind
def test_the_choices_of_one_prompt_read_it_once(kind):
    engine, model = engine_of(kind)
    prompt = text(150, seed=0)
    assert generate(engine, [prompt] * 5, 1) == [[next_token(prompt)]] * 5
    assert sum(model.step_sizes) == 150 + 4 * (150 - 144)


@either_kind
def test_a_preempted_sequence_resumes_near_where_it_stopped(kind):
    engine, model = engine_of(kind, num_pages=21)
    generate(engine, [text(110, seed=0), text(100, seed=1)], 70)
    # The younger gives way within a page, and computes again no more than that one and the one before it.
    assert 0 < sum(model.step_sizes) - (179 + 169) <= 2 * PAGE


def test_sequences_take_turns_when_there_are_fewer_slots_than_sequences():
    prompts = [text(40, seed) for seed in range(5)]
    engine, _ = engine_of("states", states=2, spare_rows=8)
    assert generate(engine, prompts, 40) == generate(engine_with(page_size=PAGE)[0], prompts, 40)


def test_a_long_reply_touches_only_a_few_low_slots():
    engine, model = engine_of("states")
    ask(engine, text(10, seed=0), 400)
    assert max(model.states) < 5


def test_one_long_prompt_does_not_push_out_the_snapshots_of_a_chat():
    engine, _ = engine_of("states", states=12)
    chat = text(40, seed=0)
    chat += ask(engine, chat, 41)[1]
    ask(engine, text(3000, seed=1))
    assert ask(engine, [*chat, 1])[0] == 80


def test_a_long_prompt_runs_in_little_more_than_a_window_of_pages():
    engine, model = engine_of("windows", window_pages=11)
    prompt = text(2000, seed=0)
    assert ask(engine, prompt, 3)[1][0] == next_token(prompt)
    assert sum(model.step_sizes) == 2002


def test_a_long_prompt_touches_only_a_few_windows_of_a_large_pool():
    engine, model = engine_of("windows", window_pages=400)
    ask(engine, text(32 * WINDOW, seed=0))
    assert (model.window_keys != 0).sum() <= 7 * WINDOW


def test_the_fullest_pool_says_how_full_the_cache_is():
    engine, _ = engine_of("states", states=4)
    engine.add(Request(0, [1] * 5))
    engine.step()
    assert engine.pages_used == 400 // 4


@pytest.mark.parametrize("start", [0, PAGE - 1, PAGE, PAGE + 1])
def test_the_cache_is_shared_only_up_to_an_image_wherever_in_a_page_that_starts(start):
    engine, _ = engine_with(budget=64, page_size=PAGE)
    asked = [with_images(Request(0, [1] * 60), (start, end)) for end in (40, 41, 40)]
    assert [run(engine, [one], 1)[0][0].cached_tokens for one in asked] == [0, whole_pages(start), 48]


def test_an_image_that_can_never_fit_is_an_error_and_not_a_wait():
    engine, _ = engine_of("windows", window_pages=11)
    engine.add(with_images(Request(0, [1] * 250), (3, 240)))
    with pytest.raises(RuntimeError, match="240 tokens does not fit"):
        engine.step()


@either_kind
def test_what_a_failed_step_was_to_write_is_never_served(kind):
    engine, model = engine_of(kind, is_asynchronous=True)
    prompt = text(150, seed=0)
    engine.add(Request(0, prompt))
    engine.step()
    model.fails = True
    with pytest.raises(StepFailedError):
        engine.step()
    engine.abort(0)
    model.fails = False
    assert ask(engine, prompt) == (0, [next_token(prompt)])
