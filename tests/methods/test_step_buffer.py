"""The step buffer: what is stored, what is retrieved, and what is refused."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from paths import FIXTURES
from tiny_encoder import save_encoder, tiny_encoder  # noqa: F401

from trl_ext.errors import InputError
from trl_ext.methods.rapo import buffer as buffer_module
from trl_ext.methods.rapo.buffer import KEY_TOKENS, StepBuffer, best_of, history_key, probe, write_buffer
from trl_ext.methods.rapo.buffer_files import write_files
from trl_ext.tools.encoder import Encoder
from trl_ext.tools.trajectory import Trajectory

EMMA, SUM, CITY = "Who wrote Emma?", "12 + 30 = ?", "Capital of Peru?"
TRAJECTORIES = [
    Trajectory(EMMA, ("guess", "Dickens"), 0.1),
    Trajectory(EMMA, ("look up Emma", "read é", "Jane Austen"), 1.0),
    Trajectory(EMMA, ("think hard", "Austen"), 1.0),
    Trajectory(SUM, ("42",), 0.5),
    Trajectory(CITY, ("open a map", "Lima")),
]


@pytest.fixture(scope="module")
def encoder(request):
    return request.getfixturevalue("tiny_encoder")


@pytest.fixture(scope="module")
def stored(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("buffer")
    write_buffer(TRAJECTORIES, folder, encoder)
    return folder


@pytest.fixture(scope="module")
def buffer(stored):
    return StepBuffer(stored)


@pytest.fixture
def copy(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "copy") / "step_buffer"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_a_key_is_the_end_of_the_history():
    assert history_key("q ", ["\na", "b"]) == "q\na\nb"
    assert history_key("q", ["x" * 2000, "end"]) == "x" * 1296 + "\nend"


@pytest.mark.parametrize("positions", [512, 64])
def test_the_token_limit_cuts_the_start(tmp_path, positions):
    limit = 512 if positions == 512 else 32
    encode = Encoder(save_encoder(tmp_path, positions=positions), last_tokens=KEY_TOKENS)
    end = "x" * (limit - 1)  # a token is a character
    whole, cut, other = encode(["question b" + end, "b" + end, "c" + end])
    assert torch.dist(whole, cut) < 1e-5 < torch.dist(whole, other)


def test_best_of_keeps_ties_in_order():
    rewards = [None, 0.0, 1.0, float("nan"), -1.0, 1.0]
    mixed = [Trajectory(question, (str(i),), reward) for i, reward in enumerate(rewards) for question in "ab"]
    assert [t.question + t.steps[0] for t in best_of(mixed, 2)] == ["a2", "a5", "b2", "b5"]
    assert [t.steps[0] for t in best_of(mixed[::2], 9)] == list("251403")


def test_each_step_is_found_by_its_history(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr(buffer_module, "_BATCH", 3)
    write_buffer(TRAJECTORIES, tmp_path, encoder)
    buffer = StepBuffer(tmp_path)
    unique = [(t, i) for t in TRAJECTORIES for i in range(len(t.steps)) if i or t.question != EMMA]
    assert len(buffer) == 10
    assert buffer.retrieve([(t.question, t.steps[:i]) for t, i in unique]) == [t.steps[i] for t, i in unique]


@pytest.mark.parametrize(
    ("history", "settings", "step"),
    [
        ((EMMA, []), {}, "guess"),
        ((EMMA, []), {"top_k": 3}, "look up Emma"),
        ((EMMA, ["think hard"]), {"top_k": 99}, "Austen"),
        ((EMMA, []), {"min_reward": 0.1}, "guess"),
        ((EMMA, []), {"min_reward": 0.2}, None),
        ((CITY, []), {"min_reward": -9}, None),
        ((SUM, []), {"same_question": True, "top_k": 99}, "42"),
        ((SUM, []), {"same_question": True, "final_steps": False}, None),
        ((CITY, ["open a map"]), {"final_steps": False}, None),
        ((CITY, []), {"final_steps": False}, "open a map"),
        (("Who wrote Emma", []), {"same_question": True}, None),
        ((" Capital of\nPeru?", ["open a map"]), {"same_question": True}, "Lima"),
    ],
)
def test_settings(buffer, history, settings, step):
    assert buffer.retrieve([history], **settings) == [step]


HISTORIES = st.tuples(st.sampled_from([EMMA, SUM, CITY, "New?"]), st.lists(st.text(max_size=8), max_size=2))


@given(st.lists(HISTORIES, max_size=5), st.integers(1, 4), st.booleans())
def test_without_final_steps_a_retrieval_is_the_same_or_skipped(buffer, histories, top_k, same_question):
    steps = buffer.retrieve(histories, top_k=top_k, same_question=same_question)
    for (question, _), step in zip(histories, steps, strict=True):
        sources = [t for t in TRAJECTORIES if t.question == question or not same_question]
        assert step in ([s for t in sources for s in t.steps] or [None])
    answers = {t.steps[-1] for t in TRAJECTORIES}
    without = buffer.retrieve(histories, top_k=top_k, same_question=same_question, final_steps=False)
    assert without == [None if step in answers else step for step in steps]


@pytest.mark.parametrize("setting", [{"top_k": 0}, {"min_reward": "1"}, {"same_question": "no"}, {"final_steps": 0}])
def test_bad_settings_are_refused(buffer, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        buffer.retrieve([], **setting)


def test_choosing_by_reward_needs_rewards(tmp_path, encoder):
    write_buffer(TRAJECTORIES[-1:], tmp_path, encoder)
    with pytest.raises(InputError, match="has none"):
        StepBuffer(tmp_path).retrieve([], min_reward=0)


def test_the_generators_are_left_alone(stored, monkeypatch):
    from transformers import PreTrainedModel

    def states():
        return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

    post_init = PreTrainedModel.post_init
    monkeypatch.setattr(PreTrainedModel, "post_init", lambda self: (random.random(), torch.rand(1), post_init(self)))
    before = states()
    StepBuffer(stored).retrieve([(EMMA, [])], top_k=2)
    assert states() == before


def test_the_fingerprint_follows_the_contents(buffer, copy, encoder):
    assert StepBuffer(copy).fingerprint == buffer.fingerprint
    write_buffer([*TRAJECTORIES[:-1], Trajectory(CITY, ("open a map", "Cuzco"))], "other", encoder)
    assert StepBuffer("other").fingerprint != buffer.fingerprint


def test_writing_harms_nothing(tmp_path, encoder, monkeypatch):
    (tmp_path / "manifest.json").write_text("mine")
    before = contents(tmp_path)
    monkeypatch.setattr(buffer_module, "_BATCH", 2)
    with pytest.raises(InputError, match="empty"):
        write_buffer([Trajectory(EMMA, ())], tmp_path, encoder)
    with pytest.raises(AttributeError):
        write_buffer([*TRAJECTORIES, Trajectory(EMMA, (None,))], tmp_path, encoder)
    assert contents(tmp_path) == before

    write_buffer(TRAJECTORIES, tmp_path, encoder)
    after = contents(tmp_path)
    with pytest.raises(InputError, match="already holds"):
        write_buffer(TRAJECTORIES[:1], tmp_path, encoder)
    assert before.items() < after.items() == contents(tmp_path).items()


@pytest.mark.parametrize("name", ["manifest.json", "keys.f32", "entries.bin", "steps.utf8"])
@pytest.mark.parametrize("harm", ["delete", "cut", "flip"])
def test_damage_is_found_at_opening(copy, name, harm):
    data = (copy / name).read_bytes()
    (copy / name).unlink()
    if harm != "delete":
        (copy / name).write_bytes(data[:-4] if harm == "cut" else bytes([data[0] ^ 1]) + data[1:])
    with pytest.raises(InputError, match="is damaged"):
        StepBuffer(copy.parent)


def test_missing_empty_and_newer_buffers_are_refused(copy, encoder):
    write_files("nothing", encoder, probe(Encoder(encoder)), [])
    (copy / "manifest.json").write_text(json.dumps({"format": 2}))
    for folder, message in [("absent", "no step buffer"), ("nothing", "is empty"), (copy, "Upgrade")]:
        with pytest.raises(InputError, match=message):
            StepBuffer(folder)


def test_another_encoder_is_refused(tmp_path, encoder):
    write_buffer(TRAJECTORIES, "buffer", str(shutil.copytree(encoder, "mine")))
    assert len(StepBuffer("buffer", str(tmp_path / "mine"))) == 10
    with pytest.raises(InputError, match="mine, not"):
        StepBuffer("buffer", encoder)
    for change in ({"seed": 1}, {"width": 16}):
        shutil.rmtree("mine")
        with pytest.raises(InputError, match="not there"):
            StepBuffer("buffer")
        save_encoder("mine", **change)
        with pytest.raises(InputError, match="other vectors"):
            StepBuffer("buffer")


def test_format_1_is_still_read(encoder):
    buffer = StepBuffer(FIXTURES / "step_buffer_format_1", encoder)
    histories = [(EMMA, []), (EMMA, ["look up Emma"]), ("2 + 2?", [])]
    assert buffer.retrieve(histories, same_question=True) == ["look up Emma", "Jane Austen", "naïve sum: 4"]
    assert buffer.retrieve(histories, min_reward=1.0) == ["look up Emma", "Jane Austen", None]
    assert buffer.retrieve(histories, final_steps=False) == ["look up Emma", None, None]


@pytest.mark.slow
def test_minilm_reads_paraphrases_and_the_latest_step(tmp_path):
    long = [Trajectory("Count.", ("1 " * 600, last, f"after {last}")) for last in ("volcanoes erupt", "violin music")]
    write_buffer([*TRAJECTORIES[1:2], *TRAJECTORIES[3:], *long], tmp_path)
    histories = [("Name the author of the novel Emma.", []), ("Count.", ["1 " * 600, "violin music"])]
    assert StepBuffer(tmp_path).retrieve(histories) == ["look up Emma", "after violin music"]
