"""`evaluate`, `compare` and `trl-ext eval`."""

import json
import math
import re
import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from datasets import Dataset
from evaluating import ROWS, SMALL, by_problem, greedy_replies, parity, run, saved
from filelock import FileLock
from harness import train
from peft import LoraConfig, get_peft_model
from small_envs import Digits
from tiny_models import TEXT, load_model, make_tokenizer

from trl_ext import (
    InputError,
    compare,
    evaluate,
)
from trl_ext.cli import main
from trl_ext.envs import Mix, ToolEnv
from trl_ext.evaluation.identity import identity
from trl_ext.functional import pass_at_k
from trl_ext.rewards import math_reward
from trl_ext.samplers import cpu_linear


def test_the_command_reports_what_its_saved_samples_give(tiny, capsys):
    model = tiny(alphabet="012")
    rows = [{"question": "1" * (n % 5 + 1), "answer": n % 5 % 3} for n in range(7)]
    Dataset.from_list(rows).to_json("sums.jsonl")
    flags = "--dataset_name sums.jsonl --num_samples 12 --max_completion_length 1 --output_dir out"
    main(["eval", "--model_name_or_path", model, *flags.split()])

    found = json.loads(Path("out/results.json").read_text())["datasets"]["sums"]
    assert (found["problems"], found["repeated_rows"]) == (5, 2)
    replies = by_problem(saved(name="sums"), "completion")
    correct = [texts.count(str(n % 3)) for n, texts in enumerate(replies)]
    assert 0 < sum(correct) < 60 == sum(map(len, replies))
    for k in range(1, 13):
        expected = fmean(1 - math.comb(12 - c, k) / math.comb(12, k) for c in correct)
        assert found["metrics"][f"pass@{k}"]["value"] == pytest.approx(expected)
    assert found["metrics"]["avg@12"]["value"] == pytest.approx(sum(correct) / 60)
    votes = [Counter(text for text in texts if text.isdigit()) for texts in replies]
    winners = [[text for text in counts if counts[text] == max(counts.values())] for counts in votes]
    expected = fmean(each.count(str(n % 3)) / max(len(each), 1) for n, each in enumerate(winners))
    assert found["metrics"]["maj@12"]["value"] == pytest.approx(expected)
    assert "5 problems with 12 samples each; 2 rows repeat a problem" in capsys.readouterr().out


@pytest.mark.parametrize("architecture", ["llama", "softcapped"])
def test_samples_follow_the_models_distribution_whatever_its_own_defaults(tiny, architecture):
    model = load_model(tiny(architecture))
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0, temperature=0.1)
    model.generation_config.update(typical_p=0.2, epsilon_cutoff=0.2, no_repeat_ngram_size=1, min_new_tokens=1)
    model.generation_config.update(suppress_tokens=[4, 5, 6, 7, 8, 9], bad_words_ids=[[10]], forced_eos_token_id=1)
    run(model, ROWS[:1], num_samples=3000, batch_size=1000, max_completion_length=1, temperature=1.5, top_k=8)
    assert model.generation_config.forced_eos_token_id == 1
    tokenizer = make_tokenizer()
    top = model(torch.tensor([tokenizer.encode(ROWS[0]["prompt"])])).logits[0, -1].detach().topk(8)
    expected = Counter()
    for token, chance in zip(top.indices, (top.values / 1.5).softmax(0).tolist(), strict=True):
        expected[tokenizer.decode([token], skip_special_tokens=True)] += chance
    drawn = Counter(record["completion"] for record in saved())
    assert drawn.keys() == expected.keys()
    assert max(abs(drawn[text] / 3000 - chance) for text, chance in expected.items()) < 0.03


@pytest.mark.parametrize("architecture", ["gpt2", "softcapped", "lfm2"])
def test_greedy_replies_are_generates_up_to_the_end_of_the_context(tiny, architecture):
    folder = tiny(architecture, context=10)
    run(folder, temperature=0, num_samples=1)
    expected = greedy_replies(load_model(folder), [row["prompt"] for row in ROWS], 6)
    assert [record["completion"] for record in saved()] == expected


def test_an_adapter_is_applied_from_its_folder(tiny):
    torch.manual_seed(0)
    adapted = get_peft_model(load_model(tiny()), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    adapted.save_pretrained("adapter")
    run("adapter", temperature=0, num_samples=1, dtype="float32")
    prompts, replies = [row["prompt"] for row in ROWS], [record["completion"] for record in saved()]
    assert replies == greedy_replies(adapted, prompts, 6) != greedy_replies(load_model(tiny()), prompts, 6)

    run(adapted, output_dir="loaded")
    with adapted.disable_adapter(), pytest.raises(InputError, match="weights was"):
        run(adapted, output_dir="loaded")


def test_a_loaded_model_and_the_callers_random_numbers_are_left_alone(tiny):
    model = load_model(tiny()).train()
    before = torch.get_rng_state()
    assert run(model, output_dir=None)["pass@4"].value > 0
    assert torch.equal(torch.get_rng_state(), before)
    assert model.training
    assert not list(Path().iterdir())


def test_weights_are_prepared_once_for_each_call(tiny, monkeypatch):
    layers, prepare = [], cpu_linear._prepared
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(cpu_linear, "_prepared", lambda layer: layers.append(layer) or prepare(layer))
    model, prompts = load_model(tiny()), [row["prompt"] for row in ROWS]
    for folder in ("before", "after"):
        layers.clear()
        run(model, temperature=0, num_samples=1, max_completion_length=8, batch_size=2, output_dir=folder)
        assert len(layers) == len(set(layers))
        assert [record["completion"] for record in saved(folder)] == greedy_replies(model, prompts, 8)
        model.lm_head.weight.data.neg_()
    assert saved("before") != saved("after")


def test_a_model_straight_from_bfloat16_training_gives_the_samples_of_its_weights(tiny, monkeypatch):
    model = train(tiny(), bf16=True, max_steps=1).trainer.model
    forward = model.forward
    model.save_pretrained("trained")
    monkeypatch.setattr(cpu_linear, "SMALLEST_WEIGHT", 1)
    run(model, max_completion_length=8)
    run(load_model("trained"), tokenizer=make_tokenizer(), max_completion_length=8, output_dir="again")
    assert saved() == saved("again")
    assert model.forward is forward


def test_an_interrupted_evaluation_ends_as_an_unbroken_one(tiny):
    graded = []

    def interrupted(completions, **columns):
        graded.append(len(completions))
        if len(graded) == 3:
            raise KeyboardInterrupt
        return parity(completions, **columns)

    with pytest.raises(KeyboardInterrupt):
        run(tiny(), reward=interrupted)
    with Path("out/samples/problems.jsonl").open("a") as file:
        file.write('{"problem": "torn')
    resumed, unbroken = run(tiny(), reward=interrupted), run(tiny(), output_dir="unbroken")
    assert graded == [8, 8, 8, 8]
    assert saved() == saved("unbroken")
    assert resumed.datasets["problems"].metrics == unbroken.datasets["problems"].metrics


def test_more_samples_problems_and_datasets_add_to_a_folder(tiny):
    first = run(tiny(), eval_size=2)
    records = saved()
    run(tiny(), eval_size=2, num_samples=8)
    assert saved()[:8] == records
    assert all(texts[:4] != texts[4:] for texts in by_problem(saved(), "completion"))
    assert run(tiny(), eval_size=2).datasets == first.datasets
    other = run(tiny(), {"../Other $set\x1b": ROWS})
    assert "\x1b" not in repr(other)
    assert len(json.loads(Path("out/results.json").read_text())["datasets"]) == 2
    assert len(list(Path("out/samples").iterdir())) == 2


def test_samples_of_another_evaluation_are_never_used(tiny):
    shutil.copytree(tiny(), "model")
    run("model")
    records = saved()
    shutil.move("model", "moved")
    run("moved")
    for options, cause in [({"temperature": 0.5}, "temperature"), ({"reward": math_reward}, "grader of problems")]:
        with pytest.raises(InputError, match=f"{cause} was"):
            run("moved", **options)
    trained = load_model("moved")
    trained.model.layers[1].mlp.up_proj.weight.data += 1e-4
    trained.save_pretrained("moved")
    with pytest.raises(InputError, match="weights was"):
        run("moved")
    with FileLock("out/.lock"), pytest.raises(InputError, match="Another evaluation is writing"):
        run(tiny())
    assert saved() == records


@pytest.mark.parametrize(
    "source",
    [
        "def reward(completions, **_): return [float(len(text) > {}) for text in completions]",
        "LEAST = {}\ndef reward(completions, **_): return [float(len(text) > LEAST) for text in completions]",
        "WANTED = re.compile('{}')\ndef reward(completions, **_): return list(map(WANTED.match, completions))",
        "def reward(completions, *, least={}, **_): return [least] * len(completions)",
        "def reward(completions, **_): return [text in {{'0', '{}'}} for text in completions]",
    ],
)
def test_an_edited_reward_is_told_from_the_old_one(source):
    def written(number):
        exec(source.format(number), scope := {"re": re})
        return identity(scope["reward"])

    assert written(1) == written(1) != written(2)


def test_a_system_prompt_is_a_setting_and_not_another_problem(tiny):
    plain, told = (
        run(tiny(), "word_problems", eval_size=2, system_prompt=s, output_dir=s or "out") for s in (None, "7")
    )
    found = compare(plain, told)
    assert (found.datasets["word_problems"].facts["problems"], found.settings) == (2, {"system_prompt": (None, "7")})
    with pytest.raises(InputError, match="system_prompt was None"):
        run(tiny(), "word_problems", eval_size=2, system_prompt="7")


def test_a_given_template_opens_the_reasoning_and_only_those_who_close_it_vote(tiny):
    tokenizer = make_tokenizer("12")
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_tokens(["</think>"], special_tokens=True)  # which decoding would drop
    tokenizer.chat_template = None
    Path("t.jinja").write_text("{{ messages[0].content }}{{ opening }}")
    options = {"tokenizer": tokenizer, "reward": math_reward, "num_samples": 200, "max_completion_length": 2}
    options |= {"batch_size": 400, "chat_template_kwargs": {"opening": "<think>"}}
    rows = [{"prompt": [{"role": "user", "content": "1"}], "answer": "1"}]
    flat = tiny(alphabet="12ab", initializer_range=0.01)
    found = run(flat, rows, chat_template_path="t.jinja", **options)
    assert {record["completion"] for record in saved() if record["reward"]} == {"</think>1"}
    counts = Counter(record["completion"] for record in saved())
    lead = counts["</think>1"] - counts["</think>2"]
    assert found["maj@200"].value == (0.5 if lead == 0 else lead > 0)
    assert tokenizer.chat_template is None


def test_a_folder_without_one_clear_model_is_refused(tiny):
    for step in (9, 10):
        shutil.copytree(tiny(), f"run/checkpoint-{step}")
    with pytest.raises(InputError, match=r"such as run.checkpoint-10"):
        run("run")
    LoraConfig(base_model_name_or_path=tiny()).save_pretrained("run/checkpoint-9")
    with pytest.raises(InputError, match="both an adapter and a whole model"):
        run("run/checkpoint-9")


def test_two_environments_are_told_apart(tiny):
    play = partial(evaluate, tiny(), output_dir="out", eval_size=1, **SMALL)
    play(env=lambda: Digits(1))
    play(env=lambda: Digits(1), num_samples=5)
    with pytest.raises(InputError, match="grader of states was"):
        play(env=lambda: Digits(2))


def test_a_mix_of_tool_environments_is_asked_a_files_questions(tiny):
    Path("sums.jsonl").write_text('{"question": "1+1", "solution": "#### 2"}')
    tools = partial(ToolEnv, {"search": str}, system="")
    for name, env in {"alone": tools, "mixed": partial(Mix, [tools])}.items():
        evaluate(tiny(), "sums.jsonl", env=env, output_dir=name, **SMALL)
        assert len(saved(name, "sums")) == 4


def test_unscored_problems_are_left_out_and_unscored_samples_are_wrong(tiny):
    async def patchy(completions, prompts, **_):
        return [None if prompt == "0+0=" or row % 4 == 0 else 1 for row, prompt in enumerate(prompts)]

    found = run(tiny(), reward=patchy)
    assert found["pass@1"].value == pytest.approx(0.75)
    assert "1 more problems could not be scored and are left out; 5 unscored samples count as wrong" in repr(found)


def test_rounding_does_not_keep_a_reward_below_the_threshold(tiny):
    def nearly(completions, **_):
        return [0.7 + 0.1 + 0.1 + 0.1, 0.999] * (len(completions) // 2)

    assert nearly("ab")[0] < 1
    assert run(tiny(), reward=nearly)["pass@1"].value == pytest.approx(0.5)


def test_numpys_numbers_are_stored_as_numbers(tiny):
    run(tiny(), num_samples=np.int64(4), seed=np.int64(1), top_k=np.int64(3))
    assert compare("out", run(tiny(), seed=1, top_k=3, output_dir="plain")).settings == {}


def test_results_that_outlive_their_samples_are_not_given_new_settings(tiny):
    run(tiny(), {"hot": ROWS})
    shutil.rmtree("out/samples")
    run(tiny(), {"cool": ROWS}, temperature=0.5)
    assert list(json.loads(Path("out/results.json").read_text())["datasets"]) == ["cool"]


@pytest.mark.parametrize("reward", ["n/a", math.nan])
def test_a_saved_reward_that_is_no_number_is_named(tiny, reward):
    run(tiny(), ROWS[:1])
    Path("out/samples/problems.jsonl").write_text(json.dumps(saved()[0] | {"reward": reward}) + "\n")
    with pytest.raises(InputError, match=r"Line 1 of .* is damaged"):
        run(tiny(), ROWS[:1])


def test_a_column_splits_the_report(tiny):
    rows = [row | {"source": "ab"[n > 1], "reward": n} for n, row in enumerate(ROWS)]
    found = run(tiny(), rows + rows[:1], split_by="source")
    assert {name: each.facts["problems"] for name, each in found.datasets.items()} == {"problems/a": 2, "problems/b": 4}


def test_a_comparison_pairs_the_shared_problems(tiny, capsys):
    run(tiny(), ROWS[1:], output_dir="first")
    second = run(tiny("qwen3"), ROWS[::-1], output_dir="second", temperature=0.7)
    before, after = (by_problem(saved(folder), "reward") for folder in ("first", "second"))
    gains = [fmean(b) - fmean(a) for a, b in zip(before, after[4::-1], strict=True)]
    found = compare("first", second)
    assert found["pass@1"].value == pytest.approx(fmean(gains))
    assert found["reward"].high - fmean(gains) == pytest.approx(2.776445 * torch.tensor(gains).std() / 5**0.5)

    main(["eval", "--compare", "first", "second", "--output_dir", "both"])
    said = capsys.readouterr().out
    assert "1 that only one model has" in said
    assert "They differ in `temperature`: 1.0, then 0.7" in said
    stored = json.loads(Path("both/comparison.json").read_text())
    assert stored["datasets"]["problems"]["metrics"]["pass@1"]["low"] == found["pass@1"].low
    with pytest.raises(InputError, match="share no problem"):
        compare("first", run(tiny(), ROWS[:1]))


def test_a_game_from_the_command_line(tiny):
    flags = ["--num_samples", "3", "--eval_size", "4", "--max_turn_length", "3", "--output_dir", "out", "--env"]
    main(["eval", "--model_name_or_path", tiny(alphabet=TEXT), *flags, "{name: frozen_lake, think: false}"])
    records = saved(name="states")
    openings = [{messages[1]["content"] for messages in each} for each in by_problem(records, "completion")]
    assert list(map(len, openings)) == [1] * 4
    assert len(set.union(*openings)) > 1
    metrics = json.loads(Path("out/results.json").read_text())["datasets"]["states"]["metrics"]
    assert metrics["reward"]["value"] == pytest.approx(fmean(record["reward"] for record in records))
    assert "maj@3" not in metrics


@pytest.mark.parametrize("architecture", ["llama", "softcapped"])
def test_success_decides_in_an_environment_and_each_episode_has_its_own_noise(tiny, architecture):
    noises = []

    class Coin:
        def reset(self, *, seed, options):
            self.wins, self.turns = options["noise_seed"] % 2, 0
            noises.append(options["noise_seed"])
            assert options["evaluation"]
            return "1", {}

        def step(self, reply):
            self.turns += 1
            return "2", 5.0, self.turns == 2, False, {"success": True} if self.wins and self.turns == 2 else {}

    found = evaluate(tiny(architecture), env=Coin, eval_size=5, num_samples=4, max_turn_length=3, batch_size=7)
    assert len(set(noises)) == 20
    assert found["pass@1"].value == pytest.approx(fmean(noise % 2 for noise in noises))
    assert found["reward"].value == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_sample": 2}, "Did you mean `num_samples`"),
        ({"num_samples": 0}, "at least 1"),
        ({"num_samples": 10**9}, "to 65536"),
        ({"temperature": 0}, "all samples of a problem are the same"),
        ({"temperature": 0, "top_p": 0.9}, "`top_p` has no effect"),
        ({"max_turns": 2}, "without `env`"),
        ({"dataset_split": "test"}, "unless the dataset is a file"),
        ({"vllm_max_model_length": 99}, "without `use_vllm`"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "template does not read"),
        ({"chat_template_path": "nowhere.jinja"}, "must be a Jinja file"),
        ({"reward": "maths"}, "Did you mean `math`"),
        ({"reward": lambda completions, **_: [1.0]}, "must return 8 finite numbers"),
        ({"reward": lambda completions, **_: ["1"] * len(completions)}, "finite numbers"),
        ({"reward": lambda completions, **_: [None] * len(completions)}, "scored no sample"),
        ({"reward": lambda completions, solution, **_: []}, "needs a column `solution`"),
        ({"dataset": [*ROWS, {"prompt": "1" * 3000, "answer": "1"}]}, "Row 6 .* no room"),
        ({"dataset": []}, "with rows"),
        ({"dataset": None}, "nothing to evaluate on"),
        ({"env": Digits}, "`reward` has no effect with `env`"),
        ({"model": "./nowhere"}, "Cannot load the model"),
    ],
)
def test_bad_input(tiny, options, message):
    with pytest.raises(InputError, match=message):
        run(**{"model": tiny()} | options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_name_or_path m --dataset_name d", "`--output_dir` is not set"),
        ("--num_sample 3", "Did you mean `num_samples`"),
        ("--compare a b --seed 1", "two folders alone"),
        ("--compare a b", "Cannot read a"),
        ("--model_name_or_path m --output_dir o --use_vllm perhaps", "true or false"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["eval", *flags.split()])


def test_files_that_are_not_ours_are_kept(tiny):
    Path("out").mkdir()
    Path("out/results.json").write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not written by an evaluation"):
        run(tiny())
    assert Path("out/results.json").read_text() == '{"mine": 1}'


def test_one_right_sample_of_four():
    estimates = [float(pass_at_k(torch.tensor([4]), torch.tensor([1]), k)) for k in (1, 2, 4)]
    assert estimates == pytest.approx([0.25, 0.5, 1])


def test_240_rows_of_30_problems_are_scored_as_30(tiny):
    rows = [{"prompt": f"{n}+0=", "answer": str(n)} for n in range(30)] * 8
    printed = str(evaluate(tiny(), rows, reward=math_reward, num_samples=2, max_completion_length=1, output_dir="out"))
    [found] = json.loads(Path("out/results.json").read_text(encoding="utf-8"))["datasets"].values()
    assert (found["problems"], found["repeated_rows"]) == (30, 210)
    assert "30 problems" in printed
