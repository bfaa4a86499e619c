"""What becomes of each field of TRL's `GRPOConfig`. A field that TRL adds fails here until it has been placed."""

import re
import warnings
from dataclasses import fields

import pytest
import trl
from accelerate import ParallelismConfig
from against_stock import assert_same_training
from harness import build, train
from paths import ROOT
from transformers import TrainingArguments

from trl_ext import Critic, DynamicSampling, ExternalTraces, InputError, VarianceFilter
from trl_ext.trainer.sampling import generate_reason

# Supported, with values that one run can hold together.
UPDATE = {
    "beta": 0.1,
    "cast_lm_head_to_fp32": True,
    "delta": 1.3,
    "disable_dropout": True,
    "epsilon": 0.02,
    "epsilon_high": 0.03,
    "mask_truncated_completions": True,
    "num_iterations": 3,
    "off_policy_mask_threshold": 0.5,
    "pad_to_multiple_of": 16,
    "reward_weights": [0.5],
    "sapo_temperature_neg": 3.0,
    "sapo_temperature_pos": 0.3,
    "scale_rewards": "batch",
    "use_bias_correction_kl": False,
    "vespo_k_neg": 1.0,
    "vespo_k_pos": 1.5,
    "vespo_lambda_neg": 4.0,
    "vespo_lambda_pos": 1.0,
}
SAMPLING = {"chat_template_kwargs": {"enable_thinking": False}, "min_p": 0.01, "top_k": 9, "top_p": 0.9}
# Supported: these have tests of their own, or are read only by code of TRL's that runs unchanged.
OTHERS = """
    ds3_gather_for_generation entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target generation_batch_size
    log_completions log_completions_hub_repo log_multimodal log_unique_prompts loss_type max_tool_calling_iterations
    max_completion_length num_completions_to_print num_generations num_generations_eval
    ref_model_mixup_alpha ref_model_sync_steps
    shuffle_dataset steps_per_generation sync_ref_model temperature transformers_continuous_batching_config
    trust_remote_code use_vllm vllm_enable_sleep_mode vllm_gpu_memory_utilization vllm_group_port
    vllm_importance_sampling_cap vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_max_model_length vllm_mode vllm_model_impl
    vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_tensor_parallel_size
"""
# Supported: transformers' training loop reads these, as it does under TRL.
INHERITED = """
    accelerator_config activation_checkpointing activation_checkpointing_kwargs adam_beta1 adam_beta2 adam_epsilon
    average_tokens_across_devices batch_eval_metrics bf16 bf16_full_eval data_seed dataloader_drop_last
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb
    ddp_find_unused_parameters ddp_static_graph ddp_timeout debug disable_tqdm do_eval do_predict do_train
    enable_jit_checkpoint eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_steps
    eval_strategy eval_use_gather_object fp16_full_eval fsdp_config full_determinism gradient_accumulation_steps
    gradient_checkpointing gradient_checkpointing_kwargs greater_is_better hub_always_push hub_model_id hub_private_repo
    hub_revision hub_strategy hub_token ignore_data_skip include_for_metrics include_num_input_tokens_seen label_names
    label_smoothing_factor learning_rate length_column_name liger_kernel_config load_best_model_at_end local_rank
    log_level log_level_replica log_on_each_node logging_first_step logging_nan_inf_filter logging_steps
    logging_strategy lr_scheduler_kwargs lr_scheduler_type max_grad_norm max_steps metric_for_best_model
    num_train_epochs optim optim_args optim_target_modules output_dir per_device_eval_batch_size
    per_device_train_batch_size prediction_loss_only project push_to_hub report_to
    restore_callback_states_from_checkpoint resume_from_checkpoint run_name save_on_each_node save_only_model save_steps
    save_strategy save_total_limit seed skip_memory_metrics tf32 torch_empty_cache_steps trackio_bucket_id
    trackio_space_id trackio_static_space_id train_sampling_strategy use_cache use_cpu use_liger_kernel warmup_steps
    weight_decay
"""
SUPPORTED = {*UPDATE, *SAMPLING, *OTHERS.split(), *INHERITED.split()}

# Each slower path, with a value of each field that leads to it.
EAGER = {"attn_implementation": "eager"}
SLOWER = {
    "Padded": {
        "model_init_kwargs": EAGER,
        "neftune_noise_alpha": 5.0,
        "router_aux_loss_coef": 0.1,
        "torch_compile": True,
        "torch_compile_backend": "eager",
        "torch_compile_mode": "default",
    },
    "TRL's micro-batches": {
        "entropy_coef": 0.1,
        "router_aux_loss_coef": 0.1,
        "top_entropy_quantile": 0.2,
        "use_adaptive_entropy": True,
    },
    "`generate`": {
        "cache_implementation": "static",
        "generation_kwargs": {"no_repeat_ngram_size": 2},
        "model_init_kwargs": EAGER,
        "repetition_penalty": 1.1,
        "use_transformers_continuous_batching": True,
        "use_transformers_paged": True,
    },
}
SHARDING = {"deepspeed", "fsdp"}  # `generate` too. They need a launcher, and so are in `test_processes.py`.

REFUSED = {
    "auto_find_batch_size": lambda: True,
    "parallelism_config": lambda: ParallelismConfig(cp_size=2),
}
# Supported alone, and refused beside this plugin.
CONFLICTS = {
    "importance_sampling_level": ("sequence", ExternalTraces),
    "multi_objective_aggregation": ("normalize_then_sum", DynamicSampling),
    "remove_unused_columns": (True, ExternalTraces),
    "router_aux_loss_coef": (0.1, VarianceFilter),
    "top_entropy_quantile": (0.2, VarianceFilter),
    "fp16": (True, Critic),
}
VLLM_CONFLICTS = {"vllm_structured_outputs_regex"}

FIELDS = {field.name for field in fields(trl.GRPOConfig) if field.init}
MANUAL = (ROOT / "docs/trainer.md").read_text(encoding="utf-8")


def model_for(tiny, name):
    return tiny("mixtral" if name == "router_aux_loss_coef" else "llama")


def fields_in(text):
    return FIELDS.intersection(re.findall(r"`(\w+)", text))


def test_every_field_is_placed():
    special = SHARDING.union(*SLOWER.values(), REFUSED, CONFLICTS, VLLM_CONFLICTS)
    assert not SUPPORTED & special
    inherited = {field.name for field in fields(TrainingArguments)}
    unplaced = FIELDS - SUPPORTED - special
    assert unplaced <= inherited, "see what TRL does with each, and add it to this file and to docs/trainer.md"
    assert (SUPPORTED | special) - FIELDS <= set(INHERITED.split()), "TRL no longer has these"
    if unplaced:  # any release of transformers 5 may be installed
        warnings.warn(f"transformers has added {sorted(unplaced)}, which are not yet placed", stacklevel=1)


@pytest.mark.parametrize("loss_type", ["dapo", "sapo", "vespo"])
def test_supported_fields_give_trls_update(tiny, loss_type):
    assert_same_training(tiny(), loss_type=loss_type, **UPDATE)


def test_supported_fields_keep_the_fast_paths(tiny, caplog):
    log = train(tiny(), model_init_kwargs={"dtype": "bfloat16"}, **UPDATE, **SAMPLING).logs[0]
    assert log["grad_norm"] > 0
    assert not re.search("padded path|TRL's micro-batches|not the fast decoder", caplog.text)


@pytest.mark.filterwarnings("ignore:`use_transformers_paged` is deprecated")
@pytest.mark.parametrize(("name", "value"), {k: v for row in SLOWER.values() for k, v in row.items()}.items(), ids=str)
def test_a_field_takes_its_slower_paths_and_no_others(tiny, caplog, name, value):
    trainer = build(model_for(tiny, name), **{name: value}).trainer
    taken = {
        "Padded": "takes the padded path" in caplog.text,
        "TRL's micro-batches": "keeps TRL's micro-batches" in caplog.text,
        "`generate`": generate_reason(trainer) is not None,
    }
    assert taken == {path: name in row for path, row in SLOWER.items()}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_fields(tiny, name):
    with pytest.raises(ValueError, match=name):
        build(tiny(), **{name: REFUSED[name]()})


@pytest.mark.parametrize("name", CONFLICTS)
def test_fields_that_are_refused_beside_a_plugin(tiny, name):
    value, plugin = CONFLICTS[name]
    options = {name: value, "reward_funcs": lambda completions, **_: [0.0] * len(completions)}
    build(model_for(tiny, name), **options)
    with pytest.raises(InputError, match=f"cannot be combined with .*{name}"):
        build(model_for(tiny, name), plugins=[plugin()], **options)


def test_the_manual_agrees():
    for path, row in (SLOWER | {"`generate`": {*SLOWER["`generate`"], *SHARDING}}).items():
        assert fields_in(re.search(rf"^\| {path} \|(.*?)\|", MANUAL, re.MULTILINE)[1]) == set(row), path
    refusals = MANUAL.partition("## What is refused")[2].partition("\n## ")[0]
    assert fields_in(refusals) == {*REFUSED, *CONFLICTS, *VLLM_CONFLICTS}
