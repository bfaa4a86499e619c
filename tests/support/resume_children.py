"""Runs that meet a fault, each in a process of its own. Importing this module warms the process that forks them."""

import builtins
import gc
import io
import itertools
import logging
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import cpu_sharding
import torch
import transformers.models.llama.modeling_llama  # noqa: F401
from harness import build, checksum_reward, problems
from resume_runs import options_of
from small_envs import digit_steps
from transformers import TrainerCallback

import trl_ext.trainer
from trl_ext.cli import main, train  # noqa: F401

digit_steps()
gc.freeze()  # or each child's first collection would copy every page


def before_each_write(action):
    """Calls `action` before Python creates, renames or removes a file. Such a hook lasts as long as its process."""
    busy = False

    def hook(event, args):
        nonlocal busy
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if not busy and (writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")):
            busy = True
            action()
            busy = False

    sys.addaudithook(hook)


def until_killed(pipe, model, method, options, resume, fatal_write):
    """Reports its progress, and is killed by its parent, or by itself at its `fatal_write`-th write in a save."""
    writes, saving = itertools.count(), False

    class Reporting(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            pipe.send(state.global_step)

        def on_step_end(self, args, state, control, **kwargs):
            nonlocal saving
            saving = control.should_save

        def on_save(self, args, state, control, **kwargs):
            nonlocal saving
            saving = False
            pipe.send(state.global_step)

    before_each_write(lambda: saving and next(writes) == fatal_write and os.kill(os.getpid(), signal.SIGKILL))
    build(model, callbacks=[Reporting()], **options_of(method, **options)).trainer.train(resume_from_checkpoint=resume)
    if fatal_write is None:
        signal.pause()
    os.kill(os.getpid(), signal.SIGKILL)


def copying_before_each_write(pipe, model, options):
    """Each copy is what a kill at that moment would leave. Reports them, with the last step known to be saved."""
    copies, saved = {}, []

    class Noting(TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            control.should_save = True  # the last step again

        def on_save(self, args, state, control, **kwargs):
            saved.append(state.global_step)

    def copy():
        files = frozenset((path, path.is_file() and path.stat().st_size) for path in Path("out").glob("*point*/**/*"))
        if saved and files not in copies:
            copies[files] = shutil.copytree("out", f"copy{len(copies)}"), saved[-1]

    trainer = build(model, callbacks=[Noting()], **options_of("repo", **options)).trainer
    before_each_write(copy)
    trainer.train()
    pipe.send(list(copies.values()))


def on_a_full_disk(pipe, model, options, resume, largest_file):
    trainer = build(model, **options_of("repo", **options)).trainer
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    try:
        trainer.train(resume_from_checkpoint=resume)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


def one_life(pipe, model, method, options, fault=None):
    """Resumes `out` if it can, and reports each whole step. It ends by a `fault`, or saves its weights in `out`."""
    if options.keys() & {"fsdp", "deepspeed"}:
        cpu_sharding.allow()
    if options.pop("large_plugins", False):
        trl_ext.trainer.rescue.MOST_BYTES_COPIED_BY_EACH = 0

    class Reporting(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            pipe.send(state.global_step)

        def on_step_begin(self, args, state, control, **kwargs):
            if fault == ("alone", state.global_step, [args.process_index]):
                raise TimeoutError
            while fault == "signal" and state.global_step == state.max_steps - 1:  # it must not finish first
                time.sleep(0.01)
                trainer.accelerator.wait_for_everyone()  # as a step would, so it notices a peer's end

        def on_step_end(self, args, state, control, **kwargs):
            pipe.send(state.global_step)

    def score(ids, flat):
        if (
            isinstance(fault, tuple)
            and trainer.state.global_step == fault[1]
            and trainer.args.process_index in fault[2]
        ):
            if fault[0] == "error":
                raise TimeoutError
            if fault[0] == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
        return checksum_reward(ids, flat)

    if "eval_steps" in options:
        options |= {"eval_dataset": problems().take(2), "per_device_eval_batch_size": 4}
    trainer = build(model, callbacks=[Reporting()], score=score, **options_of(method, **options)).trainer
    trainer.train(resume_from_checkpoint="auto", resume_with_changes=True)
    trainer.save_model()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def stuck_in_its_last_save(pipe, model, number):
    trainer = build(model, **options_of("grpo", save_strategy="no")).trainer

    class Signalling(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            before_each_write(lambda: (pipe.send("saving"), time.sleep(1000)))
            signal.raise_signal(number)

    trainer.add_callback(Signalling())
    trainer.train()


def command_on_a_full_disk(pipe, words, answer):
    """The disk has room again once the command has waited, or has asked at a terminal and been given `answer`."""

    def make_room(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        pipe.send(logged.getvalue())
        return answer

    logging.getLogger("trl_ext").addHandler(logging.StreamHandler(logged := io.StringIO()))
    sys.stdout = sys.stderr = io.StringIO()
    sys.stdin = SimpleNamespace(isatty=lambda: answer is not None, close=lambda: None)
    builtins.input = time.sleep = make_room
    resource.setrlimit(resource.RLIMIT_FSIZE, (8_000, resource.RLIM_INFINITY))
    main(words)
