"""A signal or an error leaves a checkpoint of the last whole step, from which resuming is exact."""

import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from harness import build, checksum_reward, problems
from resume_forks import PATIENCE, child, children, folders, forks
from resume_runs import NO_SAVES, assert_identical, options_of, weights
from safetensors.torch import load_file
from transformers import TrainerCallback

from trl_ext import Plugin

pytestmark = forks
TERMINATED = 128 + signal.SIGTERM
SHORT = {"max_steps": 6, **NO_SAVES}


def fail():
    raise TimeoutError


def terminate():
    signal.raise_signal(signal.SIGTERM)


def interrupt():
    signal.raise_signal(signal.SIGINT)


ENDINGS = {fail: Exception, terminate: SystemExit, interrupt: KeyboardInterrupt}


class Faults(TrainerCallback, Plugin):
    """Calls `action` once, at the named place, when `step` steps are done."""

    def __init__(self, place=None, step=None, action=None):
        self.place, self.step, self.action = place, step, action

    def at(self, place):
        if place == self.place and self.run.step() == self.step:
            self.place = self.step = None
            self.action()

    def score(self, ids, flat):
        self.at("reward")
        return checksum_reward(ids, flat) + random.random()

    def select(self, groups):
        self.at("plugin")
        return groups

    def on_train_begin(self, *args, model, optimizer, **kwargs):
        model.get_input_embeddings().register_forward_hook(lambda *_: self.at("generation"))
        model.get_input_embeddings().weight.register_hook(lambda _: self.at("backward"))
        optimizer.optimizer.register_step_post_hook(lambda *_: self.at("optimizer"))

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.at("before the optimizer")

    def on_step_end(self, *args, **kwargs):
        self.at("callback")

    def on_prediction_step(self, *args, **kwargs):
        self.at("evaluation")


def built(model, method, faults, **changes):
    options = options_of(method, **SHORT | changes)
    options["plugins"] = [*options.get("plugins", ()), faults]
    return build(model, **options, score=faults.score, callbacks=[faults])


@pytest.fixture
def _signals_do_not_end_pytest():
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    yield
    signal.signal(signal.SIGTERM, previous)


EVALUATED = {"eval_dataset": problems().take(1), "per_device_eval_batch_size": 4, "eval_strategy": "steps"}
# A generation comes every fourth step. Each fault is a place, the steps done by then, and the step that gets saved.
CHAINS = {
    "starpo": ({}, [("backward", 2, fail, 2), ("plugin", 4, fail, 4), ("callback", 5, fail, 5)]),
    "dynamic": ({"enable_jit_checkpoint": True}, [("optimizer", 1, terminate, 2), ("backward", 4, terminate, 4)]),
    "repo": (
        {"gradient_accumulation_steps": 2, "num_iterations": 1, "max_steps": 7, "eval_steps": 4, **EVALUATED},
        [
            ("reward", 1, fail, 1),
            ("generation", 2, interrupt, 2),
            ("before the optimizer", 3, fail, 3),  # by when `Replay.record` has run
            ("evaluation", 4, fail, 4),
            ("callback", 7, terminate, 7),
        ],
    ),
}


@pytest.mark.usefixtures("_signals_do_not_end_pytest")
@pytest.mark.parametrize("method", CHAINS)
def test_a_fault_anywhere_in_a_step(tiny, caplog, method):
    options, faults = CHAINS[method]
    unbroken = built(tiny(), method, Faults(), **options)
    unbroken.trainer.train()
    resume = None
    for place, step, action, saved in faults:
        with pytest.raises(ENDINGS[action]) as ending:
            built(tiny(), method, Faults(place, step, action), **options).trainer.train(resume)
        assert action is not terminate or ending.value.code == TERMINATED
        resume = f"out/checkpoint-{saved}"
        assert f"train(resume_from_checkpoint='{resume}')" in caplog.text
    resumed = built(tiny(), method, Faults(), **options)
    resumed.trainer.train(resume)
    assert_identical(weights(resumed), weights(unbroken))
    assert_identical(*([plugin.state_dict() for plugin in run.trainer.plugins] for run in (resumed, unbroken)))


def test_a_notebook_resumes_with_the_same_trainer_and_keeps_its_handlers(tiny):
    options = {"gradient_accumulation_steps": 2, "num_iterations": 1, "max_steps": 4}
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    unbroken = built(tiny(), "repo", Faults(), **options)
    unbroken.trainer.train()
    run = built(tiny(), "repo", Faults("backward", 2, interrupt), **options)
    with pytest.raises(KeyboardInterrupt):
        run.trainer.train()
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers
    run.trainer.train(resume_from_checkpoint=True)
    assert_identical(weights(run), weights(unbroken))


def test_an_error_outside_the_main_thread_is_saved_too(tiny):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(built(tiny(), "grpo", Faults("backward", 1, fail)).trainer.train).exception()
    assert folders() == ["checkpoint-1"]


def test_weights_that_may_be_half_changed_are_not_saved(tiny, caplog):
    with pytest.raises(TimeoutError):
        built(tiny(), "grpo", Faults("optimizer", 3, fail), save_strategy="steps", save_steps=2).trainer.train()
    assert folders() == ["checkpoint-2"]
    assert "could not save step 3: it ended while the weights were being changed" in caplog.text
    assert "Step 2 is saved in out/checkpoint-2" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_sigterm_still_ends_a_process_that_a_reward_forked(tiny):
    def fork_and_end():
        worker = multiprocessing.get_context("fork").Process(target=terminate)
        worker.start()
        worker.join(PATIENCE)
        codes.append(worker.exitcode)

    codes = []
    built(tiny(), "grpo", Faults("reward", 0, fork_and_end), max_steps=1).trainer.train()
    assert codes == [-signal.SIGTERM]


def test_a_second_signal_ends_the_save(tiny):
    with child("stuck_in_its_last_save", tiny(), signal.SIGTERM) as (process, pipe):
        assert pipe.recv() == "saving"
        for _ in range(PATIENCE * 5):  # the first of these pass for a launcher's echo
            if process.exitcode is None:
                os.kill(process.pid, signal.SIGTERM)
                process.join(0.2)
        assert process.exitcode == -signal.SIGTERM


def live(count, model, method, options, fault=None, meanwhile=lambda job, steps: None, **more):
    """Returns the processes' statuses, and the steps that the first reported."""
    if count > 1:
        options = options | {"per_device_train_batch_size": 2}
    with children(count, "one_life", model, method, options, fault, **more) as job:
        steps = [job[0][1].recv()]
        meanwhile(job, steps)
        for process, _ in job:
            process.join(PATIENCE)
        with suppress(EOFError):
            while job[0][1].poll():
                steps.append(job[0][1].recv())
        return [process.exitcode for process, _ in job], steps


def final_weights(count, *arguments, **more):
    assert live(count, *arguments, **more)[0] == [0] * count
    return load_file(Path("out").rename(f"finished{len(os.listdir())}") / "model.safetensors")


def assert_survives_sigterm(count, model, method, kills):
    options = {"save_steps": 3, "save_total_limit": 1, "max_steps": 12}
    options |= {} if method in ("starpo", "rapo") else {"eval_strategy": "steps", "eval_steps": 2}
    rng, times, saved = random.Random(f"{method} {count}"), [], 0

    def clock(job, steps):
        while steps[-1] < 12:
            steps.append(job[0][1].recv())
            times.append(time.monotonic())

    unbroken = final_weights(count, model, method, options, meanwhile=clock)

    def kill(job, steps):
        if steps[-1] < 11:  # a process's first step is slow, and would take most of the kills
            steps.append(job[0][1].recv())
        time.sleep(rng.uniform(0, 3) * (times[-1] - times[0]) / 11)
        for process, _ in rng.sample(job, rng.randint(1, count)):
            os.kill(process.pid, signal.SIGTERM)

    for _ in range(kills):
        codes, steps = live(count, model, method, options, "signal", kill)
        assert steps[0] >= saved
        assert all(codes)
        assert TERMINATED in codes
        saved = steps[-1] - (count > 1)  # the first process can be a step ahead of the one that saves
        print(method, count, codes, steps, folders())  # shown by `-rP`
    assert_identical(final_weights(count, model, method, options), unbroken)


@pytest.mark.parametrize(("count", "method"), [(1, "starpo"), (2, "repo")])
def test_sigterm_at_a_few_random_moments(tiny, count, method):
    assert_survives_sigterm(count, tiny(), method, kills=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["grpo", "combined", "starpo", "dynamic", "rapo"])
@pytest.mark.parametrize("count", [1, 2])
def test_sigterm_at_twenty_random_moments(tiny, count, method):
    assert_survives_sigterm(count, tiny(), method, kills=4)


FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
DEEPSPEED = {"deepspeed": {"zero_optimization": {"stage": 2}, "zero_allow_untested_optimizer": True}}
DEEPSPEED["deepspeed"] |= dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")


@pytest.mark.parametrize(
    ("sharding", "failing"),
    [
        ({}, [1]),
        pytest.param(FSDP, [0, 1], marks=pytest.mark.exhaustive),
        pytest.param(DEEPSPEED, [0, 1], marks=pytest.mark.exhaustive),
    ],
    ids=["ddp", "fsdp", "deepspeed"],
)
def test_a_signal_to_one_of_two_processes_and_then_an_error(tiny, sharding, failing):
    options = sharding | NO_SAVES | {"gradient_accumulation_steps": 2, "num_iterations": 1, "max_steps": 4}
    job = (
        {"environment": {"ACCELERATE_USE_DEEPSPEED": "true", "DS_ACCELERATOR": "cpu"}} if sharding is DEEPSPEED else {}
    )
    unbroken = final_weights(2, tiny(), "repo", options, **job)
    codes, _ = live(2, tiny(), "repo", options, ("signal", 1, [1]), **job)
    assert codes == [TERMINATED if sharding else 1, TERMINATED]
    assert live(2, tiny(), "repo", options, ("error", 3, failing), **job) == ([1, 1], [1, 2, 3])
    assert folders() == ["checkpoint-1", "checkpoint-3"]
    assert_identical(final_weights(2, tiny(), "repo", options, **job), unbroken)


@pytest.mark.exhaustive
def test_a_large_critic_is_copied_by_one_process_and_saved_by_both(tiny):
    options = NO_SAVES | {"large_plugins": True, "gradient_accumulation_steps": 2, "num_iterations": 1, "max_steps": 3}
    unbroken = final_weights(2, tiny(), "starpo", options)
    assert live(2, tiny(), "starpo", options, ("signal", 1, [1])) == ([TERMINATED] * 2, [0, 1])
    assert folders() == ["checkpoint-1", "episodes"]
    assert_identical(final_weights(2, tiny(), "starpo", options), unbroken)


@pytest.mark.exhaustive
def test_an_error_on_one_sharded_process_ends_both_without_a_checkpoint(tiny):
    codes, _ = live(2, tiny(), "grpo", FSDP | SHORT, ("alone", 1, [1]))
    assert (codes, folders()) == ([1, 1], [])
