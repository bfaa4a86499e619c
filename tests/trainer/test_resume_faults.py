"""Kills, full disks and damaged files."""

import os
import random
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import trl
from harness import build, train
from methods import OPTIONS
from peft import LoraConfig
from resume_forks import PATIENCE, child, folders, forks
from resume_runs import MID_CYCLE, NO_SAVES, assert_identical, options_of, weights
from safetensors.torch import load_file, save_file
from tiny_models import DIGITS

from trl_ext import InputError, Plugin
from trl_ext.trainer.checkpoint_folders import checkpoint_to_resume
from trl_ext.trainer.state_file import read_state, write_state

STATE = Path("out/checkpoint-1/trl_ext_state.safetensors")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


@forks
@pytest.mark.parametrize("method", OPTIONS)
def test_kills_at_random_moments(tiny, method):
    """One run is killed six times: three times after a random delay, and three times inside a save."""
    limit = {"save_total_limit": [1, 1, None][list(OPTIONS).index(method) % 3]}
    unbroken = train(tiny(), **options_of(method, **NO_SAVES))
    seconds_a_step = sum(log["step_time"] for log in unbroken.logs) / len(unbroken.logs)
    rng, saved = random.Random(method), 0
    for kill in range(6):
        fatal_write = rng.randrange(25) if kill % 2 else None
        with child("until_killed", tiny(), method, limit, kill > 0, fatal_write) as (process, pipe):
            start = pipe.recv()
            # One more if the kill fell between a checkpoint's last file and the report of it.
            assert start in (saved, saved + 1)
            saved = start or pipe.recv()  # the first life outlasts one save, so there is something to resume
            if fatal_write is None:
                time.sleep(rng.uniform(0, 3) * seconds_a_step)
                os.kill(process.pid, signal.SIGKILL)
            process.join(PATIENCE)
            assert process.exitcode == -signal.SIGKILL
            with suppress(EOFError):
                while True:
                    saved = pipe.recv()
    resumed = train(tiny(), resume=True, **options_of(method, **limit))
    assert len(unbroken.gradients) - len(resumed.gradients) in (saved, saved + 1)
    assert_identical(weights(resumed), weights(unbroken))


@forks
def test_a_kill_before_any_write_of_a_save(tiny):
    """The second save removes the first, and the third replaces the second."""
    options = {"max_steps": 2, "save_total_limit": 1, "lr_scheduler_type": "constant"}
    longer = options | {"max_steps": 3}
    with child("copying_before_each_write", tiny(), options) as (_, pipe):
        copies = pipe.recv()
    unbroken = weights(train(tiny(), **options_of("repo", **longer)))
    assert any(Path(copy, "_checkpoint-2").exists() for copy, _ in copies)

    tried = set()
    for copy, saved in copies:
        newest = Path(checkpoint_to_resume(True, copy))
        assert int(newest.name.split("-")[1]) >= saved
        assert set(os.listdir(newest)) >= set(os.listdir("out/checkpoint-3"))
        if (kind := (newest.name, *sorted(os.listdir(copy)))) not in tried:
            tried.add(kind)
            shutil.rmtree("out")
            shutil.copytree(copy, "out")
            assert_identical(weights(train(tiny(), resume=True, **options_of("repo", **longer))), unbroken, copy)
            assert folders() == ["checkpoint-3"]


@forks
def test_a_cut_save_takes_no_whole_checkpoints_place(tiny):
    train(tiny(), **options_of("repo", max_steps=2, save_steps=2))
    with child("until_killed", tiny(), "repo", {"max_steps": 3}, True, 8) as (process, _):
        process.join(PATIENCE)
    assert folders() == ["checkpoint-2", "checkpoint-3"]
    train(tiny(), resume=True, **options_of("repo", max_steps=4, save_steps=2, save_total_limit=2))
    assert folders() == ["checkpoint-2", "checkpoint-4"]


def test_a_checkpoint_that_the_user_pruned_is_left_alone(tiny):
    train(tiny(), **options_of("grpo", max_steps=2))
    Path("out/checkpoint-2/trainer_state.json").unlink()
    pruned = contents(Path("out/checkpoint-2").rename("out/checkpoint-9"))
    train(tiny(), resume=True, **options_of("grpo", max_steps=2))
    assert contents("out/checkpoint-9") == pruned


@forks
@pytest.mark.parametrize("file", ["README.md", "adapter_model.safetensors", "tokenizer.json", "optimizer.pt"])
def test_a_full_disk(tiny, file):
    """Each of these files is larger than those written before it, and another library writes it."""
    model = tiny(alphabet=DIGITS + "".join(map(chr, range(0x4E00, 0x5200))))
    options = {"max_steps": 3, "save_total_limit": 1, "peft_config": LoraConfig(r=2, target_modules="all-linear")}
    unbroken = train(model, **options_of("repo", **options | {"save_total_limit": None}))
    room = Path("out" if file == "README.md" else "out/checkpoint-2", file).stat().st_size - 100
    assert file != "tokenizer.json" or Path("out/checkpoint-2/adapter_model.safetensors").stat().st_size < room
    for step in (2, 3):
        shutil.rmtree(f"out/checkpoint-{step}")
    before = contents("out/checkpoint-1")

    with child("on_a_full_disk", model, options, True, room) as (_, pipe):
        message = pipe.recv()
    assert message.startswith("OSError: Cannot write out/checkpoint-2, with ")
    assert message.endswith("Earlier checkpoints are intact.")
    assert folders() == ["checkpoint-1"]
    assert contents("out/checkpoint-1") == before
    assert_identical(weights(train(model, resume=True, **options_of("repo", **options))), weights(unbroken))


@forks
def test_a_full_disk_keeps_the_checkpoint_that_was_to_be_replaced(tiny):
    train(tiny(), **options_of("repo", max_steps=2))
    before = contents("out/checkpoint-2")
    with child("on_a_full_disk", tiny(), {}, "out/checkpoint-1", 10_000) as (_, pipe):
        assert "Cannot write out/checkpoint-2" in pipe.recv()
    assert folders() == ["checkpoint-1", "checkpoint-2"]
    assert contents("out/checkpoint-2") == before


def flip(position):
    data = bytearray(STATE.read_bytes())
    data[position // 8] ^= 1 << position % 8
    STATE.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (STATE.unlink, {}, "is missing, so Replay cannot be restored"),
        (lambda: os.truncate(STATE, 0), {}, "is damaged"),
        (lambda: os.truncate(STATE, STATE.stat().st_size - 9), {}, "is damaged"),
        (lambda: flip(-80), {}, "is damaged .its checksum does not match"),
        (lambda: save_file(load_file(STATE), STATE), {}, "is damaged"),
        (lambda: save_file(load_file(STATE), STATE, {"format_version": "2"}), {}, "format 2, from a newer trl-ext"),
        (lambda: None, {"plugins": []}, r"holds the state of \['Replay'\]"),
        (lambda: None, {"beta": 0.1, "sync_ref_model": True}, "`sync_ref_model` cannot resume"),
        (STATE.unlink, {"plugins": [], "beta": 0.1, "sync_ref_model": True}, "`sync_ref_model` cannot resume"),
        (lambda: STATE.with_name("trainer_state.json").unlink(), {}, "There is no whole checkpoint in out"),
    ],
)
def test_lost_state_is_an_error(tiny, damage, options, message):
    train(tiny(), **options_of("repo", max_steps=1))
    damage()
    with pytest.raises(InputError, match=message):
        train(tiny(), resume=True, **options_of("repo") | options)


def test_no_flipped_bit_is_read_as_other_state(tiny):
    train(tiny(), **options_of("repo", max_steps=1))
    values, sections = read_state(STATE)
    refused = 0
    for position in random.Random(0).sample(range(8 * STATE.stat().st_size), 300):
        flip(position)
        try:
            read = read_state(STATE)
        except InputError:
            refused += 1
        else:  # as in the header's padding
            assert read[0] == values
            assert_identical(read[1], sections)
        flip(position)
    assert refused > 290


def test_a_rollout_field_from_a_newer_version_is_an_error(tiny):
    train(tiny(), **options_of("grpo", max_steps=1))
    values, sections = read_state(STATE)
    values["cycle"]["rollouts"][0]["mood"] = 1
    write_state(STATE, values, sections)
    with pytest.raises(InputError, match=r"`mood`.*newer trl-ext"):
        train(tiny(), resume=True, **options_of("grpo"))


def test_a_stock_checkpoint_resumes_with_a_warning(tiny, caplog):
    train(tiny(), **MID_CYCLE | {"max_steps": 1}, trainer_class=trl.GRPOTrainer)
    resumed = train(tiny(), resume=True, **MID_CYCLE | {"max_steps": 5})
    assert "any unfinished generation is sampled again" in caplog.text
    assert (len(resumed.gradients), len(resumed.batches)) == (4, 2)


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt"])
def test_a_lost_optimizer_is_reported(tiny, caplog, file):
    train(tiny(), **options_of("grpo", max_steps=1))
    train(tiny(), resume=True, **options_of("grpo", max_steps=2, **NO_SAVES))
    assert "start afresh" not in caplog.text
    STATE.with_name(file).unlink()
    train(tiny(), resume=True, **options_of("grpo", max_steps=2))
    assert "the optimizer and the learning rate's schedule start afresh" in caplog.text


def test_plugin_state_must_be_tensors(tiny):
    class Counting(Plugin):
        def state_dict(self):
            return {"weights": torch.ones(1), "count": 3}

    with pytest.raises(TypeError, match=r"Counting\.state_dict.*`count`"):
        build(tiny(), **MID_CYCLE, plugins=[Counting()]).trainer.train()
    assert folders() == []
