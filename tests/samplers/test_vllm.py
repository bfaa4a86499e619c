"""Real vLLM. `.ci/run` builds the environment that these need."""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from evaluating import ROWS, greedy_replies, run, saved
from formula import assert_follows_objective, leads_with_trace, logps_under, newest
from harness import PROMPTS, Row, build, encode, problems, relative_error, train
from methods import FORMULAS, OPTIONS
from paths import ROOT
from peft import get_peft_model
from real_vllm import (
    COLOCATED,
    EXACT,
    LARGEST_GAP,
    SIZES,
    assert_each_turn_follows_its_own_history,
    exact_engines,
    gaps,
    launch_two_processes,
    lora,
    nf4,
    note_requests,
    real_server,
    served_by,
)
from same_replies import assert_same_replies_and_scores
from small_envs import Digits, digit_steps
from tiny_models import TEXT, load_model

from trl_ext import ExternalTraces, InputError, Replay, evaluate
from trl_ext.cli import main
from trl_ext.cli.recipe_file import read_recipe

pytestmark = pytest.mark.vllm

GREEDY = {"generation_kwargs": {"temperature": 0}}
RECIPES = ROOT / "recipes"
GAP_WARNING = "vLLM's log-probs differ from the training model's"


@pytest.fixture(autouse=True)
def _engines():
    with exact_engines():
        yield


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(**SIZES)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with real_server(model, tmp_path_factory.mktemp("server") / "log") as url:
        yield url


def adapted(folder):
    return get_peft_model(load_model(folder), lora()["peft_config"])


def assert_in_sync(result):
    """The log-probs moved by far more than the gap allows, and vLLM kept up."""
    probe = [Row([4, 5], list(range(4, 17)), 0, {})]
    (first,), (last,) = (logps_under(result.trainer.model, result.weights[step], probe, 1) for step in (0, -1))
    assert (last - first).abs().mean() > 10 * LARGEST_GAP
    assert max(gaps(result)) < LARGEST_GAP
    corrected = [log for log in result.logs if "sampling/masked_rows" in log]
    assert max(log["sampling/sampling_logp_difference/mean"] for log in corrected) < LARGEST_GAP
    assert {log["sampling/masked_rows"] for log in corrected} == {0}


@pytest.mark.parametrize("adapter", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", OPTIONS)
@pytest.mark.grid
def test_every_method_trains(model, method, adapter, caplog):
    result = train(model, **COLOCATED | (lora() if adapter else {}) | OPTIONS[method]())
    assert_in_sync(result)
    assert GAP_WARNING not in caplog.text
    if method in FORMULAS:
        assert_follows_objective(result, adapted(model) if adapter else load_model(model), **FORMULAS[method])


def test_tied_weights_sync(tiny):
    assert_in_sync(train(tiny(**SIZES, tie_word_embeddings=True), **COLOCATED, learning_rate=0.2))


def test_without_the_repack_tied_weights_drift_and_warn(tiny, monkeypatch, caplog):
    monkeypatch.setattr("trl_ext.trainer.vllm._repack_head_after_each_sync", lambda generation: None)
    before_any_update, *later = gaps(train(tiny(**SIZES, tie_word_embeddings=True), **COLOCATED, learning_rate=0.2))
    assert before_any_update < LARGEST_GAP
    assert min(later) > 100 * LARGEST_GAP
    assert GAP_WARNING in caplog.text


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1.5, "top_p": 0.7, "top_k": 512},  # TRL's config wants a `top_k`; this one cuts nothing
        {"temperature": 0.6, "top_k": 3},
        {"temperature": 1.3, "min_p": 0.2, "top_k": 512},
        {"temperature": 2.0, "top_p": 0.8, "top_k": 6, "min_p": 0.15, "num_iterations": 2, "beta": 0.1},
        {"temperature": 1.5, "generation_kwargs": {"top_p": 0.6}},
    ],
    ids=str,
)
def test_log_probs_agree_through_filters(model, sampling):
    result = build(model, **COLOCATED | OPTIONS["combined"]() | sampling)
    result.trainer.train()
    assert max(log.get("sampling/gap", 0) for log in result.logs) < LARGEST_GAP
    assert max(log["sampling/sampling_logp_difference/max"] for log in result.logs) < LARGEST_GAP
    assert_follows_objective(result, load_model(model), reference=load_model(model), **FORMULAS["combined"])


def test_qlora_stays_in_sync_across_evaluations(model, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # where evaluating would repack
    evaluation = {"eval_dataset": problems(), "eval_strategy": "steps", "eval_steps": 1}
    result = train(model, **COLOCATED, **nf4(), **evaluation)
    assert_in_sync(result)
    history = result.trainer.state.log_history
    assert [log["eval_sampling/gap"] < LARGEST_GAP for log in history if "eval_reward" in log] == [True] * 3


def test_only_sampled_rows_are_requested(model):
    result = build(model, plugins=[ExternalTraces(), Replay()], **COLOCATED)
    requests = note_requests(result.trainer)
    result.trainer.train()
    counts = zip(PROMPTS, [3, 3, 4, 3], strict=True)  # the third problem has no trace
    assert requests == [[encode(result.trainer, prompt) for prompt, count in counts for _ in range(count)]] * 3
    assert result.logs[-1]["replay/hit_rate"] == 1


def test_the_seed_decides_the_samples(model):
    def samples(seed):
        return [row.completion for row in train(model, **COLOCATED | {"max_steps": 1, "seed": seed}).batches[0]]

    assert samples(1) == samples(1) != samples(2)


@pytest.mark.parametrize("adapter", [dict, lora], ids=["full", "lora"])
def test_resuming_syncs_the_weights(model, adapter):
    def start():
        return build(model, plugins=[Replay()], save_strategy="steps", save_steps=1, **COLOCATED, **adapter())

    unbroken = start()
    unbroken.trainer.train()
    resumed = start()
    resumed.trainer.train(resume_from_checkpoint="out/checkpoint-1")
    assert len(resumed.gradients) == 2
    assert_in_sync(resumed)
    assert relative_error(resumed.gradients[-1], unbroken.gradients[-1]) < 1e-4


def test_going_back_to_a_checkpoint_syncs_the_weights(model):
    """vLLM last sampled at step 1, and the checkpoint is another run's at that same step."""
    train(model, **COLOCATED | {"max_steps": 1, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1})
    result = train(model, **COLOCATED | {"max_steps": 2})
    result.trainer.train(resume_from_checkpoint="out/checkpoint-1")
    assert gaps(result)[-1] < LARGEST_GAP


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_two_processes_of_which_one_has_nothing_to_sample(model, mode, request):
    job = launch_two_processes(model, *([request.getfixturevalue("server")] if mode == "server" else []))
    assert job.returncode == 0, job.stderr[-5000:]
    first, second = (torch.load(f"process{index}.pt", weights_only=False) for index in range(2))
    if mode == "colocate":
        assert [list(map(len, each["requests"])) for each in (first, second)] == [[0, 0, 0], [1, 1, 1]]
    assert max(first["gaps"]) < LARGEST_GAP
    whole = SimpleNamespace(**first, trainer=SimpleNamespace(args=first["args"]))
    whole.batches = [mine + theirs for mine, theirs in zip(first["batches"], second["batches"], strict=True)]
    reference = adapted(model) if mode == "server" else load_model(model)
    assert_follows_objective(whole, reference, is_trace=partial(leads_with_trace, group_size=2), replay=newest(2))
    assert relative_error(first["gradients"][-1], second["gradients"][-1]) == 0
    assert_each_turn_follows_its_own_history(model)


def test_two_processes_with_fsdp2_share_one_engine(model):
    job = launch_two_processes(model, script="vllm_shared_engine.py")
    assert job.returncode == 0, job.stderr[-5000:]
    assert [gap < LARGEST_GAP for gap in torch.load("gaps0.pt")] == [True] * 3


@pytest.mark.parametrize("method", OPTIONS)
def test_every_method_trains_on_a_server(model, server, method):
    result = train(model, **served_by(server) | OPTIONS[method](), learning_rate=0.2)  # unscaled advantages are small
    assert_in_sync(result)
    if method in FORMULAS:
        assert_follows_objective(result, adapted(model), **FORMULAS[method])


def test_a_colocated_engine_gives_training_and_the_command_the_same_replies(model, monkeypatch):
    import vllm

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setattr(vllm, "LLM", partial(vllm.LLM, **EXACT))
    assert_same_replies_and_scores(model, COLOCATED | GREEDY, "--use_vllm --dtype float32")


def test_a_server_gives_training_and_the_command_the_same_replies(model, server):
    assert_same_replies_and_scores(model, served_by(server) | GREEDY, f"--vllm_server_base_url {server}")


def test_a_server_evaluates_an_adapter_and_refuses_another_model(tiny, model, server):
    torch.manual_seed(0)
    changed = get_peft_model(load_model(model), lora(init_lora_weights=False, lora_alpha=32)["peft_config"])
    changed.save_pretrained("adapter")
    run("adapter", temperature=0, num_samples=1, vllm_server_base_url=server)
    prompts, replies = [row["prompt"] for row in ROWS], [record["completion"] for record in saved()]
    assert replies == greedy_replies(changed, prompts, 6) != greedy_replies(load_model(model), prompts, 6)
    settings = {"eval_size": 1, "num_samples": 2, "temperature": 0, "max_turn_length": 3, "max_completion_length": 40}
    assert evaluate(model, env=Digits, vllm_server_base_url=server, **settings)["reward"].value == pytest.approx(
        evaluate(model, env=Digits, dtype="float32", **settings)["reward"].value
    )
    with pytest.raises(InputError, match="its scores would not be those of"):
        run(tiny(), vllm_server_base_url=server, output_dir="other")


def test_a_server_that_filters_agrees_and_brings_no_warning(model, server, caplog):
    assert_in_sync(train(model, **served_by(server), temperature=1.5, top_k=6, top_p=0.8, min_p=0.15))
    assert "biased" not in caplog.text


def test_a_server_lacks_the_4_bit_weights_and_that_is_not_silent(model, server, caplog):
    result = train(model, **served_by(server) | nf4() | {"max_steps": 1})
    assert gaps(result)[0] > 0.05
    assert GAP_WARNING in caplog.text


@pytest.mark.parametrize(
    "path", sorted([*RECIPES.glob("gpu/*.yaml"), *RECIPES.glob("paper/*.yaml")]), ids=lambda path: path.stem
)
def test_the_gpu_recipes_step_with_vllm(tiny, path):
    """`test_cli.py` gives each its own data set's layout."""
    recipe, model = read_recipe(str(path)), tiny(**SIZES, alphabet=TEXT, context=16384)
    rows = [{"question": f"{n} + 1?", "answer": f"It is {n + 1}.\n#### {n + 1}"} for n in range(32)]
    Dataset.from_list(rows).to_json("sums.jsonl")
    flags = "--max_steps 2 --output_dir out --bf16 false --eval_size 0 --eval_strategy no"
    if "step_buffer" in recipe:
        flags += f" --step_buffer {digit_steps()} --dataset_name sums.jsonl --max_turn_length 4 --num_generations 8"
        flags += " --gradient_accumulation_steps 4"
    elif "env" in recipe:
        flags += " --max_turns 2 --max_turn_length 8 --num_generations 4 --gradient_accumulation_steps 2"
    else:
        flags += " --dataset_name sums.jsonl --max_completion_length 24 --gradient_accumulation_steps 8"
    if "generation_batch_size" in recipe:
        flags += " --generation_batch_size 16"
    env = ["--env", "{name: tools, search: 'builtins:str', guide: [search]}"] if "step_buffer" in recipe else []
    main(["train", str(path), "--model_name_or_path", model, *flags.split(), *env])
    history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    assert [log["sampling/gap"] < LARGEST_GAP for log in history if "reward" in log] == [True, True]
