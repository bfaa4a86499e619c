"""Two processes, launched with the configs in `recipes/accelerate/`. A launch is slow, so each checks many things."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_deepspeed_cmd_env
from datasets import Dataset
from formula import assert_follows_objective, leads_with_trace, newest
from harness import build, free_port, relative_error
from hypothesis import example, given
from hypothesis import strategies as st
from paths import ROOT, SUPPORT
from peft import PeftModel
from scripted import train_scripted
from small_envs import digit_steps
from tiny_models import TEXT, load_model
from two_processes import FIXED, SAMPLED, scripted_cases

from trl_ext import ExternalTraces, GRPOTrainer, InputError, Replay
from trl_ext.cli.recipe_file import read_recipe
from trl_ext.learn.planning import Planner
from trl_ext.rollout import Rollout
from trl_ext.trainer.distributed import check_launch

CONFIGS = ROOT / "recipes/accelerate"
ENVIRONMENT = (
    os.environ | {"PYTHONFAULTHANDLER": "1"} | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
)


def launch(config, *arguments, machines=1):
    """Each machine's exit status and output."""
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", CONFIGS / f"{config}.yaml"]
    command += f"--num_processes 2 --num_machines {machines} --main_process_ip 127.0.0.1".split()
    command += ["--main_process_port", str(free_port())]
    script = [SUPPORT / "two_processes.py", *arguments]
    environment = ENVIRONMENT | {"TEST_STEP_BUFFER": digit_steps()}
    logs = [Path(f"machine{rank}.log") for rank in range(machines)]
    with ExitStack() as stack:
        launchers = []
        for rank, log in enumerate(logs):
            output = dict.fromkeys(("stdout", "stderr"), stack.enter_context(log.open("w")))
            launcher = subprocess.Popen([*command, "--machine_rank", str(rank), *script], env=environment, **output)
            launchers.append(stack.enter_context(launcher))
            stack.callback(launcher.terminate)  # which, unlike a kill, it passes on to its workers
        return [(launcher.wait(timeout=600), log.read_text()) for launcher, log in zip(launchers, logs, strict=True)]


def seen_under(config, *arguments):
    ((status, output),) = launch(config, config, *arguments)
    assert status == 0, output[-8000:]
    return [torch.load(f"process{index}.pt", weights_only=False) for index in range(2)]


@pytest.fixture
def recipe(tiny):
    """A recipe and its flags, with traces short enough to train on."""
    rows = [{"question": f"{n} + 1?", "answer": f"So.\n#### {n + 1}"} for n in range(8)]
    Dataset.from_list(rows).to_json("sums.jsonl")
    return (
        f"cpu/combined --model_name_or_path {tiny(alphabet=TEXT, tie_word_embeddings=True)} --bf16 false "
        f"--dataset_name {Path('sums.jsonl').resolve()} --max_completion_length 32 --learning_rate 1e-2 "
        "--num_generations 4 --per_device_train_batch_size 3 --gradient_accumulation_steps 2 --train_size 3 "
        "--per_device_eval_batch_size 1 --warmup_steps 0"
    ).split()


@cache
def on_one_process(model, case, sharding):
    return train_scripted(model, 1, **scripted_cases(sharding)[case]())


def assert_like_one_process(seen, sharding, model):
    first, second = (each["scripted"] for each in seen)
    for case in scripted_cases(sharding):
        alone = on_one_process(model, case, "ddp" if sharding == "fsdp2" else sharding)
        assert any(change.any() for change in alone.changes[0].values()), case
        for outcome in (first[case], second[case]):
            assert outcome.sharding == sharding, case
            for actual, expected in zip(outcome.changes, alone.changes, strict=True):
                if any(change.any() for change in expected.values()):
                    assert relative_error(actual, expected) < 1e-4, case
                else:
                    assert not any(change.any() for change in actual.values()), case
            for metric in ("reward", "grad_norm", "eval_reward", "eval_loss", "eval_pass@2", "eval_maj@4"):
                actual, expected = ([log[metric] for log in o.logs if metric in log] for o in (outcome, alone))
                assert actual == pytest.approx(expected, rel=1e-3), (case, metric)

    assert any(log.get("eval_pass@2") for log in first["evaluated"].logs)
    assert second["nothing_to_train"].pass_tokens == [1, 1]  # the filler's
    assert (first["nothing_to_sample"].sampled_rows, second["nothing_to_sample"].sampled_rows) == ((0, 0), (1, 1))
    for loads in zip(first["three_groups"].pass_tokens, second["three_groups"].pass_tokens, strict=True):
        assert max(loads) - min(loads) <= 8, "more than one row apart"
    sent = [sum(both) for both in zip(*(each["growing_buffer"].sent_bytes for each in (first, second)), strict=True)]
    held = first["growing_buffer"].state_bytes
    assert held[-1] > 2 * held[0]
    assert min(sent) > 0
    assert sent[-1] - sent[0] < (held[-1] - held[0]) / 2


def test_ddp(tiny):
    seen = seen_under("ddp", tiny())
    assert_like_one_process(seen, "ddp", tiny())
    assert seen[0]["refusals"] == {}

    first, second = (each["sampled"] for each in seen)
    for name, options in SAMPLED.items():
        batches, weights, gradients, args = first[name]
        assert args.world_size == 2
        whole = [mine + theirs for mine, theirs in zip(batches, second[name][0], strict=True)]
        result = SimpleNamespace(
            batches=whole, weights=weights, gradients=gradients, trainer=SimpleNamespace(args=args)
        )
        plugins = {type(plugin) for plugin in options.get("plugins", [])}
        methods = {"is_trace": leads_with_trace} if ExternalTraces in plugins else {}
        methods |= {"replay": newest(4)} if Replay in plugins else {}
        assert_follows_objective(result, load_model(tiny()), reference=load_model(tiny()), **methods)
        assert relative_error(gradients[-1], second[name][2][-1]) == 0, name
    for name in FIXED:
        for actual, expected in zip(first[name][2], first[f"stock_{name}"][2], strict=True):
            assert relative_error(actual, expected) < 1e-4, name


REFUSED = {
    "fsdp2": ["tools", "use_transformers_continuous_batching"],
    "deepspeed_zero2": [],
    "deepspeed_zero3": ["tools", "use_transformers_continuous_batching", "critic", "eval_on_start"],
}


@pytest.mark.parametrize("sharding", REFUSED)
def test_sharded(tiny, recipe, sharding):
    if sharding.startswith("deepspeed"):
        pytest.importorskip("deepspeed")
    seen = seen_under(sharding, tiny(), *recipe)
    assert_like_one_process(seen, sharding, tiny())
    assert [name for name, message in seen[0]["refusals"].items() if name in message] == REFUSED[sharding]

    base = tiny(alphabet=TEXT, tie_word_embeddings=True)
    start = load_model(base).state_dict()
    loaders = {"full": load_model, "lora": lambda path: PeftModel.from_pretrained(load_model(base), path)}
    for name, load in loaders.items():
        models = [load(folder) for folder in (name, f"{name}_resumed")]
        unbroken, resumed = ((m.merge_and_unload() if name == "lora" else m).state_dict() for m in models)
        assert 1e-3 < relative_error(unbroken, start) < 0.5, name  # trained, and not drawn anew as it was loaded
        assert relative_error(resumed, unbroken) == 0, name
    history = json.loads(Path("full/trainer_state.json").read_text())["log_history"]
    assert [log["step"] for log in history if "eval_reward" in log] == [0, 3]


def test_a_reward_that_raises_on_one_machine_ends_both(tiny):
    machines = launch("ddp", "failing", tiny(), machines=2)
    assert time.time() - float(Path("failed_at").read_text()) < 30
    for status, output in machines:
        assert status != 0
        assert "no such answer" in output
    assert re.search("Process 1 failed: The reward function .* raised KeyError", machines[0][1])


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_the_slurm_script_trains_on_two_machines(recipe, tmp_path):
    stand_ins = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": 'shift; SLURM_NODEID=1 timeout 300 "$@" & SLURM_NODEID=0 timeout 300 "$@" && wait $!',
    }
    for name, body in stand_ins.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "1"}
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    flags = ["--max_steps", "2", "--eval_size", "2", "--output_dir", tmp_path / "out", "--system_prompt", "Add it up."]
    subprocess.run(
        ["bash", CONFIGS / "slurm.sh", CONFIGS / "ddp.yaml", *recipe, "--use_cpu", *flags],
        env=ENVIRONMENT | slurm | {"PATH": path, "MAIN_PORT": str(free_port())},
        cwd=ROOT,
        check=True,
    )
    args = torch.load("out/training_args.bin", weights_only=False)
    assert (args.generation_batch_size, args.per_device_train_batch_size, args.steps_per_generation) == (12, 3, 2)
    assert relative_error(load_model("out").state_dict(), load_model(recipe[2]).state_dict()) > 1e-3


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.stem)
def test_launch_configs_are_accelerates_and_not_recipes(path):
    config = load_config_from_file(str(path))
    flags = f"--num_machines 2 --machine_rank 1 --main_process_ip 127.0.0.1 --config_file {path} train.py"
    args = launch_command_parser().parse_args(flags.split())
    assert {*config.fsdp_config, *config.deepspeed_config} <= set(vars(args))  # its loader lets a misspelt one pass
    args = _validate_launch_command(args)[0]
    assert args.mixed_precision == "no"  # any other would override a recipe's `bf16: false`
    if args.use_deepspeed:
        args.deepspeed_fields_from_accelerate_config = ""
        assert prepare_deepspeed_cmd_env(args)[0] is None  # or a command that logs in to the other machines
    with pytest.raises(InputError, match="There is no recipe") as refusal:
        read_recipe(f"accelerate/{path.stem}")
    assert "accelerate" not in str(refusal.value).split("one of:")[1]


def test_processes_that_would_each_train_alone_are_refused(tiny, monkeypatch):
    """As under `torchrun` with no accelerator and no `use_cpu`, where accelerate counts one process."""
    trainer = build(tiny()).trainer
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="each would train alone"):
        check_launch(trainer)


@pytest.mark.parametrize(("kind", "name"), [("tp", "tensor"), ("cp", "Context"), ("sp", "sequence")])
def test_splitting_a_row_across_processes_is_refused(tiny, monkeypatch, kind, name):
    monkeypatch.setattr(GRPOTrainer, f"get_{kind}_size", lambda self: 2)
    with pytest.raises(InputError, match=f"{name} .*parallelism"):
        build(tiny())


@given(
    groups=st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 60), min_size=1, max_size=8)), min_size=1),
    processes=st.integers(2, 8),
    packed=st.booleans(),
)
@example(groups=[(5, [20] * 8)] * 3, processes=2, packed=True)
@example(groups=[(5, [60] * 4), (5, [5] * 12)], processes=2, packed=False)
def test_no_process_gets_much_more_than_its_share(groups, processes, packed):
    rollouts = [
        Rollout((index,) * prompt, torch.ones(length, dtype=torch.long), torch.ones(length, dtype=torch.bool), 0.0)
        for index, (prompt, lengths) in enumerate(groups)
        for length in lengths
    ]
    planner = Planner(10**6, packed, processes)
    (shares,) = planner.shard(planner.split(rollouts))
    loads = [planner.tokens(rows) for rows in shares]
    if packed:
        longest = max(planner.tokens([rollout]) for rollout in rollouts)
        assert max(loads) <= planner.tokens(rollouts) / processes + 2 * longest  # a repeated prompt, and one row
    elif processes == 2:
        ordered = sorted(rollouts, key=lambda rollout: -planner.tokens([rollout]))
        cuts = range(len(ordered) + 1)
        assert max(loads) == min(max(planner.tokens(ordered[:at]), planner.tokens(ordered[at:])) for at in cuts)
    else:
        assert max(loads) <= -(-len(rollouts) // processes) * max(planner.tokens([r]) for r in rollouts)
