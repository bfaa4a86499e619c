# RL-PLUS on generated word problems: a few minutes on two CPU cores.
method: rl_plus
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: word_problems
output_dir: runs/quickstart

num_generations: 4
per_device_train_batch_size: 32
max_completion_length: 40
max_steps: 30
learning_rate: 5.0e-5
lr_scheduler_type: linear
warmup_steps: 2
gradient_checkpointing: false

eval_size: 256
num_generations_eval: 1
per_device_eval_batch_size: 64
logging_steps: 1
save_strategy: "no"
