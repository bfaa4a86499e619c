# StarPO-S on FrozenLake, without slips or reasoning. A 135M model learns little more than the format.
# For a game that it solves, see docs/starpo.md.
method: starpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
env: {name: frozen_lake_no_slip, think: false}
output_dir: runs/starpo

num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
max_turns: 2
max_turn_length: 16
max_steps: 24
learning_rate: 3.0e-5
critic_learning_rate: 1.0e-4
warmup_steps: 2
gradient_checkpointing: false

eval_size: 128
per_device_eval_batch_size: 64
logging_steps: 1
save_strategy: "no"
