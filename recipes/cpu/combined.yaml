# Replay, traces and expected-improvement advantages together.
method: [repo, rl_plus, ei]
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: word_problems
train_size: 32
output_dir: runs/combined

num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
max_completion_length: 48
max_steps: 40
learning_rate: 3.0e-5
warmup_steps: 2
gradient_checkpointing: false

eval_size: 64
num_generations_eval: 1
per_device_eval_batch_size: 64
logging_steps: 1
save_strategy: "no"

replay_strategy: recency
exploration_gamma: 0.5
retries: 2.0
