"""TRL's own client against a stand-in server. The client needs vLLM installed."""

import math
import time

import pytest
import trl
from formula import assert_follows_objective, expected_gradient, group_advantages, leads_with_trace
from harness import build, fixed_rollouts, relative_error, train
from peft import get_peft_model
from real_vllm import LARGEST_GAP, assert_each_turn_follows_its_own_history, gaps, launch_two_processes, lora, served_by
from stand_in_vllm import Engine, serving
from tiny_models import load_model

from trl_ext import ExternalTraces, InputError, Replay

pytestmark = pytest.mark.vllm


@pytest.fixture
def server(tiny):
    with serving(Engine(tiny())) as engine:
        yield engine


@pytest.fixture
def adapted(tiny):
    return get_peft_model(load_model(tiny()), lora()["peft_config"])


def test_each_continuation_is_its_own_prompts_beside_traces(tiny, server, adapted):
    result = train(tiny(), plugins=[ExternalTraces()], max_completion_length=14, **served_by(server.url))
    sampled = [row for rows in result.batches for index, row in enumerate(rows) if not leads_with_trace(index, row)]
    assert len(sampled) == 3 * 13
    assert [row.completion[:-2] for row in sampled] == [row.prompt for row in sampled] == server.prompts
    assert_follows_objective(result, adapted, is_trace=leads_with_trace)


def test_episodes_keep_their_own_histories_when_one_process_finishes_early(tiny, server):
    job = launch_two_processes(tiny(), server.url)
    assert job.returncode == 0, job.stderr[-5000:]
    for episode in assert_each_turn_follows_its_own_history(tiny()):
        assert episode.completion_ids[:2].tolist() == list(episode.prompt_ids[:2])


def test_small_gaps_mask_long_samples_and_spare_traces(tiny, server, adapted, caplog):
    server.offset, server.length = -0.012, 100  # a ratio of exp(1.2) = 3.3, and TRL masks those above 3
    result = train(tiny(), plugins=[ExternalTraces()], max_completion_length=100, **served_by(server.url))
    assert gaps(result) == pytest.approx([0.012] * 3, abs=LARGEST_GAP)
    assert [log["sampling/masked_rows"] for log in result.logs] == [1, 1, 1]
    assert "masked most sampled rows" in caplog.text
    assert "log-probs differ" not in caplog.text

    def traces_only(rows, args):
        return [group_advantages(rows, args)[0] * bool(rows[0].columns["trace"]), 0, 0, 0]

    expected = expected_gradient(adapted, result, 2, is_trace=leads_with_trace, advantages_of=traces_only)
    assert relative_error(result.gradients[2], expected) < 1e-4


def test_the_masked_share_counts_sampled_rows_only(tiny, server):
    """Of 3 samples of 6 tokens, 4 of 3 and 3 of 14, the last pass exp(1.1). The flat problem's skip the update."""
    server.offset = -0.1
    result = train(tiny(), plugins=[ExternalTraces()], max_completion_length=14, **served_by(server.url))
    assert result.logs[0]["sampling/masked_rows"] == pytest.approx(3 / 10)


@pytest.mark.parametrize("offset", [-0.3, math.nan])
def test_a_large_gap_warns_though_nothing_is_corrected_or_trained(tiny, server, offset, caplog):
    server.offset = offset
    result = train(tiny(), score=lambda *_: 0.0, vllm_importance_sampling_correction=False, **served_by(server.url))
    assert result.logs[0]["rows/skipped"] == 1
    assert caplog.text.count("vLLM's log-probs differ from the training model's") == 1


@pytest.mark.parametrize("sampling", [{"temperature": 0.8}, {"top_k": 3}, {"generation_kwargs": {"temperature": 2}}])
def test_raw_log_probs_are_refused_where_they_differ(tiny, server, sampling):
    server.logprobs_mode = "raw_logprobs"
    with pytest.raises(InputError, match="`--logprobs-mode processed_logprobs`"):
        build(tiny(), **served_by(server.url) | {"temperature": 1.0} | sampling)
    assert max(gaps(train(tiny(), temperature=1.0, **served_by(server.url)))) < LARGEST_GAP


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits"])
def test_logits_are_always_refused(tiny, server, mode):
    server.logprobs_mode = mode
    with pytest.raises(InputError, match=f"reports `{mode}`"):
        build(tiny(), temperature=1.0, **served_by(server.url))


def test_with_sampling_masks_the_gradient_is_stocks(tiny, server):
    server.return_sampling_mask = True
    options = {"top_k": 3, "max_completion_length": 14, "beta": 0.1, "vllm_importance_sampling_mode": "token_truncate"}
    stock, ours = (train(tiny(), trainer_class=c, **options, **served_by(server.url)) for c in (trl.GRPOTrainer, None))
    assert ours.trainer.vllm_generation.return_sampling_mask
    for actual, expected in zip(ours.gradients, stock.gradients, strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{"top_k": -1, "top_p": 0.9}, {"top_k": 3, "plugins": [ExternalTraces()]}, {"top_k": 3, "plugins": [Replay()]}],
)
def test_no_sampling_masks_without_top_k_or_beside_other_rows(tiny, server, options):
    server.return_sampling_mask = True
    assert not build(tiny(), **options, **served_by(server.url)).trainer.vllm_generation.return_sampling_mask


def test_a_rollout_function_returns_no_sampling_masks_so_its_log_probs_are_rescaled(tiny, server):
    server.return_sampling_mask = True

    def rollout(prompts, trainer):
        output = fixed_rollouts()(prompts, trainer)
        return output | {"logprobs": [[0.0] * len(ids) for ids in output["completion_ids"]]}

    def gradient():
        options = {"top_k": 3, "vllm_importance_sampling_mode": "token_truncate", "rollout_func": rollout}
        return train(tiny(), **options, **served_by(server.url)).gradients[0]

    offered = gradient()
    server.return_sampling_mask = False
    assert relative_error(offered, gradient()) < 1e-4


@pytest.mark.parametrize("options", [{}, {"rollout_func": fixed_rollouts()}], ids=["generating", "rollout_func"])
def test_a_server_whose_engine_dies_ends_the_run_with_the_cause(tiny, server, options):
    result = build(tiny(), **served_by(server.url), **options)
    server.death, server.prompts = "engine", ["already asked"] if options else []
    with pytest.raises(ConnectionError, match=rf"{server.url} stopped answering at step {1 if options else 2}.* 500"):
        result.trainer.train()


def test_a_server_that_dies_ends_both_processes_promptly(tiny, server, tmp_path):
    server.death = "process"
    job = launch_two_processes(tiny(), server.url)
    last_sync = (tmp_path / "out/.vllm_lora/trl-policy-v2").stat().st_mtime
    assert time.time() - last_sync < 45
    assert job.returncode != 0
    assert f"The vLLM server at {server.url} stopped answering at step 2" in job.stderr
    assert "Connection refused" in job.stderr
