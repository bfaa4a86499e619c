"""No run replaces another's work, shares its folder or resumes as another run, and none writes a secret down."""

import copy
import json
import pickle
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from datasets import Dataset, concatenate_datasets
from harness import build, problems, train
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from resume_forks import PATIENCE, child, folders, forks
from safetensors.torch import load_file, save_file
from tiny_models import load_model
from transformers import TrainerCallback

from trl_ext import InputError
from trl_ext.cli import main

SAVING = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 1}
FAULTS = {}


def reward(completion_ids, trainer_state, **kwargs):
    if error := FAULTS.pop(trainer_state.global_step, None):
        raise error
    return [sum(ids) % 3 for ids in completion_ids]


def command(model, flags=""):
    small = "--max_steps 2 --eval_size 0 --train_size 4 --max_completion_length 2 --gradient_accumulation_steps 1"
    small += f" --model_name_or_path {model} --output_dir out --reward_funcs {__name__}:reward --learning_rate 0.01"
    return ["train", "cpu/grpo", *small.split(), *flags.split()]


def model_file(folder="out"):
    return Path(folder, "model.safetensors").read_bytes()


def test_a_failing_reward_shows_its_traceback_and_the_command_that_resumes(tiny, capsys, caplog):
    main(command(tiny(), "--output_dir unbroken"))
    FAULTS[1] = TimeoutError()
    with pytest.raises((SystemExit, Exception)) as ending:  # the second is shown by Python
        main(command(tiny(), "--resume_from_checkpoint auto"))
    assert "in reward\n    raise error" in capsys.readouterr().err or ending.value.__cause__
    assert "TimeoutError" in str(ending.value)
    assert folders() == ["checkpoint-1"]
    shutil.copytree("out", "requeued")

    main(shlex.split(caplog.text.partition("To resume it, run: trl-ext")[2].splitlines()[0]))
    main(command(tiny(), "--resume_from_checkpoint auto --output_dir requeued"))
    assert model_file() == model_file("requeued") == model_file("unbroken") != model_file("out/checkpoint-1")


def test_a_model_is_replaced_only_when_asked(tiny):
    main(command(tiny(), "--output_dir other --save_strategy steps --save_steps 1"))
    shutil.copytree(tiny(), "out")
    for flags in ("", "--resume_from_checkpoint other/checkpoint-1", "--resume_from_checkpoint auto"):
        with pytest.raises(SystemExit, match=r"out holds a model already.*`overwrite_output_dir`"):
            main(command(tiny(), flags))
    assert model_file() == model_file(tiny())

    before = model_file("other")
    main(command(tiny(), "--output_dir other --overwrite_output_dir --max_steps 1"))
    assert model_file("other") != before
    assert not list(Path("other").glob("checkpoint-*"))


def test_a_run_never_replaces_the_checkpoint_that_is_its_model(tiny):
    train(tiny(), **SAVING)
    train("out/checkpoint-1", peft_config=LoraConfig(r=2, target_modules="all-linear")).trainer.save_model("adapter")
    before = model_file("out/checkpoint-1")
    for model in ("out/checkpoint-1", "adapter"):
        with pytest.raises(SystemExit, match="checkpoint-1, and would replace that checkpoint"):
            main(command(model, "--overwrite_output_dir --save_strategy steps --save_steps 1"))
    assert model_file("out/checkpoint-1") == before


def test_rotation_removes_only_this_runs_checkpoints(tiny):
    train(tiny(), **SAVING | {"save_steps": 4}, max_steps=4)
    train(tiny(), **SAVING, max_steps=2, save_total_limit=1)
    assert folders() == ["checkpoint-2", "checkpoint-4"]
    best = {"load_best_model_at_end": True, "metric_for_best_model": "reward", "eval_strategy": "steps"}
    best |= {"eval_dataset": problems().take(1), "per_device_eval_batch_size": 4}
    assert len(train(tiny(), resume=True, **SAVING, **best, max_steps=3, save_total_limit=1).gradients) == 1
    assert folders() == ["checkpoint-3", "checkpoint-4"]


def test_a_second_run_in_a_folder_is_refused(tiny):
    class StartingAnother(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            with ThreadPoolExecutor(1) as pool:
                errors.append(pool.submit(train, tiny()).exception())
                errors.append(pool.submit(main, command(tiny())).exception())

    errors = []
    train(tiny(), callbacks=[StartingAnother()])
    assert ["Another run is training in out" in str(error) for error in errors] == [True, True]
    assert len(train(tiny()).gradients) == 1


def test_resuming_as_another_run_is_refused_unless_it_is_meant(tiny):
    def options():
        return SAVING | {"max_steps": 2, "peft_config": LoraConfig(r=2, target_modules="all-linear")}

    shutil.copytree(tiny(), "base")
    train("base", **options() | {"max_steps": 1})
    Path("base").rename("moved")
    shutil.copytree(tiny(), "base")
    save_file(
        {name: -weight for name, weight in load_file("moved/model.safetensors").items()}, "base/model.safetensors"
    )
    for model, change, named in (
        ("base", {}, "the base model was `base"),
        ("moved", {"dataset": problems(prompt=["1", "2", "3", "4"])}, "the training set was `4 rows"),
        ("moved", {"score": lambda ids, flat: len(ids)}, "the reward was `reward"),
        ("moved", {"optim": "adamw_torch"}, "`optim` was `sgd` and is now `adamw_torch`"),
    ):
        with pytest.raises(InputError, match=f"differs from this one: {named}[^;]*`resume_with_changes`"):
            train(model, resume=True, **options() | change)
    same_rows = problems().map(lambda row: row).select_columns(["trace", "flat", "prompt"])
    assert len(train("moved", resume=True, **options(), dataset=same_rows).gradients) == 1
    meant = build("base", **options() | {"max_steps": 3})
    meant.trainer.train(resume_from_checkpoint=True, resume_with_changes=True)
    assert len(meant.gradients) == 1


def test_a_model_that_was_trained_in_place_is_still_its_runs_base(tiny):
    model = load_model(tiny())
    train(model, **SAVING)
    assert len(train(model, resume=True, **SAVING, max_steps=2).gradients) == 1


def test_changed_optimizer_settings_are_applied(tiny):
    options = SAVING | {"optim": "adamw_torch", "dataset": problems(flat=[False] * 4)}
    train(tiny(), **options)
    moments = torch.load("out/checkpoint-1/optimizer.pt")["state"][0]
    resumed = train(tiny(), resume=True, **options, max_steps=2, weight_decay=0.5, adam_beta2=0.5, adam_epsilon=0.01)
    name, weight = next(resumed.trainer.model.named_parameters())
    gradient = resumed.gradients[0][name]
    mean = (0.9 * moments["exp_avg"] + 0.1 * gradient) / (1 - 0.9**2)
    square = (0.5 * moments["exp_avg_sq"] + 0.5 * gradient**2) / (1 - 0.5**2)
    expected = resumed.weights[0][name] * (1 - 0.05 * 0.5) - 0.05 * mean / (square.sqrt() + 0.01)
    torch.testing.assert_close(weight.detach(), expected)


def test_a_changed_learning_rate_is_applied_and_saved(tiny):
    options = SAVING | {"max_steps": 4, "lr_scheduler_type": "linear", "dataset": problems(flat=[False] * 4)}
    train(tiny(), **options)
    for step in (1, 2):  # the second checkpoint is by then the resumed run's
        resumed = train(tiny(), resume=f"out/checkpoint-{step}", **options, learning_rate=0.4)
        assert [log["learning_rate"] for log in resumed.logs[1:]] == pytest.approx([0.3, 0.2, 0.1])
        for name, gradient in resumed.gradients[0].items():
            expected = resumed.weights[0][name] - 0.4 * (1 - step / 4) * gradient
            torch.testing.assert_close(resumed.weights[1][name], expected)


def test_a_changed_learning_rate_is_refused_where_the_schedule_adapts(tiny):
    options = SAVING | {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_steps": 5}
    options |= {"eval_dataset": problems().take(1), "per_device_eval_batch_size": 4}
    train(tiny(), **options)
    with pytest.raises(InputError, match=r"`learning_rate` was `0\.05` and is now `0\.4`"):
        train(tiny(), resume=True, **options, learning_rate=0.4)


def test_the_best_model_has_the_highest_reward_unless_a_metric_is_named(tiny):
    def by_step(completions, trainer_state, **kwargs):
        return [{2: 1.0}.get(trainer_state.global_step, 0.0)] * len(completions)

    options = SAVING | {"load_best_model_at_end": True, "eval_strategy": "steps", "max_steps": 3}
    options |= {"eval_dataset": problems().take(1), "per_device_eval_batch_size": 4, "reward_funcs": by_step}
    assert train(tiny(), **options).trainer.state.best_global_step == 2
    assert train(tiny(), **options, metric_for_best_model="eval_loss").trainer.state.best_global_step == 1


@forks
@pytest.mark.parametrize(("answer", "folder"), [(None, "out"), ("elsewhere", "elsewhere")])
def test_a_full_disk_at_the_final_save_loses_nothing(tiny, answer, folder):
    words = command(tiny(), "--max_steps 1 --reward_funcs math")
    with child("command_on_a_full_disk", words, answer) as (process, pipe):
        message = pipe.recv()
        process.join(PATIENCE)
        assert process.exitcode == 0
    assert "Cannot write out, with " in message
    assert "The trained model is still in memory" in message
    assert load_file(f"{folder}/model.safetensors").keys() == load_file(f"{tiny()}/model.safetensors").keys()
    assert json.loads(Path(folder, "trainer_state.json").read_text())["global_step"] == 1


def test_no_file_and_no_message_holds_a_secret(tiny, caplog):
    flags = "--hub_token SECRET1 --save_strategy steps --save_steps 2 --max_steps 3 --report_to tensorboard"
    flags += ' --model_init_kwargs {"token":"SECRET2"} --vllm_server_base_url http://me:SECRET3@localhost'
    FAULTS[1] = KeyboardInterrupt()
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        main(command(tiny(), flags))
    main(command(tiny(), f"{flags} --resume_from_checkpoint auto"))
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert sum(path.name == "training_args.bin" for path in files) == 4
    assert any("tfevents" in path.name for path in files)
    assert [path for path in files if b"SECRET" in path.read_bytes()] == []
    assert "--resume_from_checkpoint out/checkpoint-1" in caplog.text
    assert "SECRET" not in caplog.text


def test_a_token_still_works_in_memory(tiny):
    args = train(tiny(), hub_token="SECRET", **SAVING).trainer.args
    assert args.hub_token == copy.deepcopy(args).hub_token == "SECRET"
    assert torch.load("out/checkpoint-1/training_args.bin", weights_only=False).hub_token is None
    assert pickle.loads(pickle.dumps(args)).hub_token is None


@settings(max_examples=12)
@given(st.lists(st.text(max_size=3), min_size=1, max_size=6), st.data())
def test_a_datasets_description_follows_its_rows_and_not_their_storage(prompts, data):
    from trl_ext.trainer.provenance import describe_dataset

    rows = Dataset.from_dict({"prompt": prompts})
    pieces = concatenate_datasets([Dataset.from_dict({"prompt": [each]}) for each in reversed(prompts)])
    assert describe_dataset(pieces.select(reversed(range(len(rows))))) == describe_dataset(rows)
    prompts[data.draw(st.integers(0, len(prompts) - 1))] += "x"
    assert describe_dataset(Dataset.from_dict({"prompt": prompts})) != describe_dataset(rows)
