# RePO (arXiv 2506.09340) with the settings of the authors' released recipe, for one GPU with vLLM.
# For more GPUs, keep 32 fresh rows a step: GPUs x batch size x accumulation steps.
method: repo
model_name_or_path: Qwen/Qwen3-1.7B
dataset_name: zwhe99/DeepMath-103K
train_size: 1024  # as many as the authors drew, though not the same problems
# The prompt and the thinking switch are our choices.
system_prompt: Solve the problem, and put the final answer in \boxed{}.
chat_template_kwargs: {enable_thinking: false}  # 1,024 tokens rarely reach the end of Qwen3's reasoning
output_dir: runs/paper_repo

num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 8
max_completion_length: 1024
temperature: 1.0
top_k: 50

replay_strategy: reward
num_replay_samples: 8
replay_capacity: 16
replay_min_size: 16  # so replay runs in the third epoch only
replay_weight: 1.0

num_train_epochs: 3
learning_rate: 1.0e-6
lr_scheduler_type: cosine
warmup_steps: 0.1

use_vllm: true
vllm_mode: colocate
vllm_max_model_length: 4096
vllm_importance_sampling_correction: false  # the authors' trainer has none

logging_steps: 1
save_steps: 256
save_total_limit: 2
