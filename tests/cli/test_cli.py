import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from paths import ROOT
from small_envs import digit_steps, skip_without_isolation
from tiny_models import TEXT, load_model

from trl_ext.cli import main
from trl_ext.cli.recipe_file import packaged_recipes, read_recipe
from trl_ext.cli.settings import parse_settings
from trl_ext.cli.train import build_trainer
from trl_ext.methods.rapo.buffer import StepBuffer

RECIPES = ROOT / "recipes"
MINIMAL = "method: rl_plus\nmodel_name_or_path: ./no/such/model\ndataset_name: word_problems\n"


@pytest.fixture
def small(tiny):
    model = tiny(alphabet=TEXT)
    return (
        f"--model_name_or_path {model} --max_steps 2 --max_completion_length 56 --output_dir out --bf16 false".split()
    )


def history():
    return json.loads(Path("out/trainer_state.json").read_text())["log_history"]


def test_import_and_help_load_nothing_heavy():
    code = (
        "import sys, trl_ext, trl_ext.cli\n"
        "try: trl_ext.cli.main(['--help'])\n"
        "except SystemExit: print({'torch', 'trl', 'transformers', 'datasets'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "train" in output
    assert output.endswith("set()\n")


def test_a_recipe_names_several_methods_in_any_order():
    def config(*methods):
        return parse_settings({"method": list(methods), "model_name_or_path": "m", "dataset_name": "d"}, []).training

    combined = config("ei", "repo", "rl_plus")
    assert (combined.loss_type, combined.scale_rewards, combined.epsilon) == ("grpo", "none", 0.2)
    assert config("ei", "rl_plus").loss_type == "dr_grpo"
    assert type(config("rl_plus", "ei", "repo")) is type(combined)
    restored = pickle.loads(pickle.dumps(combined))
    assert {type(p).__name__ for p in restored.make_plugins()} == {"ExpectedImprovement", "ExternalTraces", "Replay"}


@pytest.mark.parametrize("name", ["quickstart", *(f"cpu/{path.stem}" for path in sorted(RECIPES.glob("cpu/*.yaml")))])
def test_small_recipes_train_evaluate_and_save(name, small, capsys):
    retrieval = ["--step_encoder", StepBuffer(digit_steps()).encoder, "--max_completion_length", "512"]
    main(["train", name, *small, "--eval_size", "8", *retrieval * (name == "cpu/rapo")])
    assert name != "cpu/rapo" or all(log["retrieval/rate"] > 0 for log in history() if "reward" in log)
    printed = capsys.readouterr()
    assert "% before, " in printed.out
    assert "reward=" in printed.err
    assert [log["step"] for log in history() if "eval_reward" in log] == [0, 2]
    assert all(log["tokens/generated"] > 0 for log in history() if "reward" in log)
    assert load_model("out").dtype == torch.float32


@pytest.mark.parametrize("game", ["bandit", "sokoban", "frozen_lake"])
def test_the_starpo_paper_recipes_step(small, game):
    flags = ["--use_vllm", "false", "--max_completion_length", "150", "--max_turn_length", "6", "--eval_size", "4"]
    main(["train", f"paper/starpo_{game}", *small, *flags, "--gradient_accumulation_steps", "8", "--max_steps", "1"])
    [log] = [log for log in history() if "reward" in log]
    assert (log["filter/kept"], log["episodes/failed"]) == (0.25, 0)
    assert min(log["grad_norm"], log["critic/grad_norm"]) > 0


def test_the_rapo_paper_recipe_steps_on_its_layout(small):
    skip_without_isolation()
    row = {"prompt": [{"role": "user", "content": "1 + 1?"}], "ability": "math", "reward_model": {"ground_truth": "2"}}
    Dataset.from_list([row] * 4).to_parquet("train_10k.parquet")
    env = json.dumps(read_recipe("paper/rapo")["env"] | {"search": "crates"})
    flags = ["--use_vllm", "false", "--generation_batch_size", "32", "--step_buffer", digit_steps(), "--env", env]
    main(["train", "paper/rapo", *small, *flags])
    assert [log["reward"] for log in history() if "reward" in log] == [-1, -1]  # a random model writes no tags


def test_a_recipe_names_its_own_environment_rows_and_held_out_game(small, capsys):
    Path("counting.py").write_text(
        "class Counting:\n"
        "    def __init__(self, pay): self.pay = pay\n"
        "    def reset(self, seed=None, options=None): return options['word'], {}\n"
        "    def step(self, reply): return '', self.pay * len(reply), False, False, {}\n"
    )
    Dataset.from_dict({"word": list("abcdef")}).to_json("words.jsonl")
    Path("r.yaml").write_text("method: repo\nenv: {name: 'counting:Counting', pay: 2}\nmax_turns: 2\n")
    flags = ["--dataset_name", "words.jsonl", "--eval_size", "2", "--max_turn_length", "3", "--logging_steps", "1"]
    main(["train", "r.yaml", *small, *flags, "--eval_env", "[bandit, {name: sokoban, think: false}]"])
    assert [(log["episodes/turns"], log["reward"] > 6) for log in history() if "reward" in log] == [(2, True)] * 2
    assert "Held-out success: 0.0% before" in capsys.readouterr().out


def test_an_outside_environment_trains_unchanged(small):
    pytest.importorskip("gem")
    env = "{name: 'gem:make', env_id: 'game:GuessTheNumber-v0-easy'}"
    main(["train", "cpu/starpo", *small, "--env", env, "--eval_size", "0"])
    assert [(log["episodes/failed"], log["reward"] < 0) for log in history() if "reward" in log] == [(0, True)] * 2
    assert "Guess The Number" in Path("out/episodes/train-000000.txt").read_text()


def test_the_launch_script_with_lora_on_a_file(small):
    rows = [{"question": f"What is {n} + 1?", "answer": f"<<{n}+1>>\n#### {n + 1}"} for n in range(20)]
    Dataset.from_list(rows).to_json("sums.jsonl")
    flags = [*small, "--dataset_name", "sums.jsonl", "--eval_size", "4", "--use_peft"]
    subprocess.run([sys.executable, RECIPES / "train.py", RECIPES / "cpu/rl_plus.yaml", *flags], check=True)
    assert all(log["grad_norm"] > 0 and log["traces/reward"] == 1 for log in history() if "reward" in log)
    assert Path("out/adapter_model.safetensors").exists()


def test_the_paper_recipe_steps_on_its_layout(small):
    row = {
        "prompt": [{"role": "system", "content": "Think."}, {"role": "user", "content": "1 + 1?"}],
        "target": [{"role": "assistant", "content": "<think>\nhm</think>\\boxed{2}"}],
        "reward_model": {"ground_truth": "2"},
    }
    Dataset.from_list([row] * 4).to_parquet("luffy.parquet")
    flags = ["--use_vllm", "false", "--generation_batch_size", "32", "--gradient_accumulation_steps", "8"]
    main(["train", "paper/rl_plus", *small, "--dataset_name", "luffy.parquet", *flags])
    assert [log["grad_norm"] > 0 for log in history() if "grad_norm" in log] == [True, True]


@pytest.mark.parametrize("name", ["paper/repo", "gpu/ei"])
def test_the_deepmath_recipes_step_on_its_layout(small, name):
    row = {"question": "1 + 1?", "final_answer": "2", "difficulty": 1.0, "r1_solution_1": "2"}
    Dataset.from_list([row | {"difficulty": float(n)} for n in range(1100)]).to_parquet("deepmath.parquet")
    main(["train", name, *small, "--dataset_name", "deepmath.parquet", "--use_vllm", "false", "--eval_size", "0"])
    assert [log["tokens/generated"] > 0 for log in history() if "reward" in log] == [True, True]


@pytest.mark.parametrize("path", packaged_recipes().values(), ids=lambda path: path.stem)
def test_no_recipe_keeps_narrow_weights(path):
    assert parse_settings(read_recipe(str(path)), []).model.dtype == "float32"


def test_values_as_people_write_them():
    text = (
        MINIMAL + "learning_rate: 1e-6\nsave_strategy: no\nlora_target_modules: [a, b]\ngeneration_kwargs: {top_k: 3}\n"
    )
    Path("r.yaml").write_bytes((text + "max_steps: 5\nshuffle_dataset: true").replace("\n", "\r\n").encode("utf-8-sig"))
    settings = parse_settings(read_recipe("r.yaml"), ["--max_steps", "7", "--shuffle_dataset", "false"])
    args = settings.training
    assert (args.learning_rate, args.save_strategy, args.max_steps, args.shuffle_dataset) == (1e-6, "no", 7, False)
    assert (settings.model.lora_target_modules, args.generation_kwargs) == (["a", "b"], {"top_k": 3})


def test_a_mapping_may_be_a_yaml_flag_and_a_quoted_word_stays_one():
    Path("r.yaml").write_text(MINIMAL)
    flags = ["--chat_template_kwargs", "{enable_thinking: false, effort: 'off'}", "--system_prompt", "{a: b}"]
    settings = parse_settings(read_recipe("r.yaml"), flags)
    assert settings.training.chat_template_kwargs == {"enable_thinking": False, "effort": "off"}
    assert settings.data.system_prompt == "{a: b}"


def test_adapter_and_4bit_settings_without_their_switch_bring_a_warning(caplog):
    recipe = {"model_name_or_path": "m", "dataset_name": "d", "lora_r": 64, "use_bnb_nested_quant": True}
    parse_settings(recipe, ["--use_peft", "--load_in_4bit"])
    assert "no effect" not in caplog.text
    parse_settings(recipe, [])
    assert "`lora_r` has no effect without `use_peft: true`" in caplog.text
    assert "`use_bnb_nested_quant` has no effect without `load_in_4bit: true`" in caplog.text


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (MINIMAL + "learning_rat: 1", [], "Unknown setting `learning_rat`. Did you mean `learning_rate`?"),
        (MINIMAL, ["--max_step", "2"], "Unknown setting `max_step`. Did you mean `max_steps`?"),
        (MINIMAL + "trace_column: t", ["--method", "grpo"], "`trace_column` is a setting of `method: rl_plus`"),
        (MINIMAL, ["--method", "ppo"], "`method` is 'ppo', but must be one of"),
        (MINIMAL + "max_steps: many", [], "max_steps"),
        (MINIMAL + "max_steps: [1]", [], "`max_steps` cannot be [1]"),
        (MINIMAL + "method: grpo", [], "duplicate key"),
        (MINIMAL + "num_generations: 3", [], "must be divisible by `num_generations`"),
        (MINIMAL, [], "Cannot load the model './no/such/model'"),
        (MINIMAL, ["--dataset_name", "absent.jsonl"], "There is no file absent.jsonl"),
        (MINIMAL + "eval_strategy: epoch", [], "nothing to evaluate on"),
        (MINIMAL + "train_size: 1\ngradient_accumulation_steps: 2", [], "1 training problems, and one batch takes 2"),
        (MINIMAL + "resume_from_checkpoint: true\noutput_dir: out", [], "There is no whole checkpoint in out"),
        (MINIMAL, ["--env", "sokobam"], "Did you mean `sokoban`?"),
        (MINIMAL, ["--env", "{name: sokoban"], "Write it as in"),
        (MINIMAL + "chat_template_kwargs:\n  enable_thinking: no", [], "`no` in line 5 may be a flag or a word"),
        (MINIMAL, ["--generation_kwargs", "{do_sample: Off}"], "`Off` in line 1 may be a flag or a word"),
        (MINIMAL + "max_turns: 3", [], "need `env`"),
        ("method: grpo", [], "`model_name_or_path` is not set"),
        ("- a list", [], "must hold `field: value` lines"),
    ],
)
def test_faults_end_in_a_message(text, flags, message):
    Path("r.yaml").write_text(text)
    with pytest.raises(SystemExit) as stop:
        main(["train", "r.yaml", *flags])
    assert message in str(stop.value)


def test_an_adapter_trains_in_float32_over_narrow_frozen_weights(small):
    trainer = build_trainer(parse_settings(read_recipe("cpu/grpo"), [*small, "--use_peft", "--bf16", "true"]))
    kinds = {(weight.requires_grad, weight.dtype) for weight in trainer.model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


def test_an_adapter_records_the_revision_of_its_base(small):
    trainer = build_trainer(parse_settings(read_recipe("cpu/grpo"), [*small, "--use_peft", "--model_revision", "v2"]))
    trainer.save_model()
    assert json.loads(Path("out/adapter_config.json").read_text())["revision"] == "v2"


def test_resumes_from_the_latest_checkpoint(small):
    flags = [
        "train",
        "cpu/combined",
        *small,
        *["--train_size", "4", "--eval_size", "0", "--save_strategy", "steps", "--save_steps", "2"],
    ]
    main(flags)
    main([*flags, "--max_steps", "3", "--resume_from_checkpoint", "true"])
    assert [log["replay/hit_rate"] for log in history() if "reward" in log] == [0, 1, 1]


def test_an_unknown_recipe_lists_the_packaged_ones():
    with pytest.raises(SystemExit, match=r"There is no recipe fast.*cpu/grpo.*quickstart"):
        main(["train", "fast"])


def test_recipes_are_listed_and_copied_out_whole(capsys):
    main(["recipes"])
    listed = {line.split()[0] for line in capsys.readouterr().out.partition("\n\n")[0].splitlines()}
    assert {"quickstart", "cpu/combined", "train.py", "accelerate/fsdp2.yaml", "accelerate/slurm.sh"} <= listed

    def contents(folder):
        files = (path for path in folder.rglob("*.*") if "__pycache__" not in path.parts)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    main(["recipes", "--output_dir", "all"])
    assert contents(Path("all")) == contents(RECIPES)
    assert len(listed) == len(contents(RECIPES))
    main(["recipes", "cpu/ei", "gpu", "train.py", "--output_dir", "some"])
    assert contents(Path("some")).keys() == {"cpu/ei.yaml", "gpu/ei.yaml", "train.py"}


def test_copying_recipes_spares_an_edited_one():
    Path("quickstart.yaml").write_text("mine")
    with pytest.raises(SystemExit, match=r"quickstart\.yaml exists and differs"):
        main(["recipes", "--output_dir", "."])
    with pytest.raises(SystemExit, match=r"no packaged `cpu/gpro`\. Did you mean `cpu/grpo\.yaml`"):
        main(["recipes", "cpu/ei", "cpu/gpro", "--output_dir", "."])
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_narrow_weights_at_a_low_rate_bring_a_warning(small, caplog):
    main(["train", "cpu/grpo", *small, "--dtype", "bfloat16", "--learning_rate", "1e-6", "--eval_size", "0"])
    assert "round away most updates" in caplog.text


@pytest.mark.slow
def test_a_real_model_steps_on_gsm8k(samples, caplog):
    flags = ["--max_completion_length", "160", "--max_steps", "2", "--eval_size", "0", "--output_dir", "out"]
    flags += ["--gradient_accumulation_steps", "2", "--num_generations", "4", "--per_device_train_batch_size", "4"]
    main(["train", str(RECIPES / "cpu/rl_plus.yaml"), "--dataset_name", str(samples / "gsm8k_train.jsonl"), *flags])
    assert [0 < log["grad_norm"] < float("inf") for log in history() if "grad_norm" in log] == [True, True]
    assert "padded path" not in caplog.text
    assert "TRL's loop" not in caplog.text
