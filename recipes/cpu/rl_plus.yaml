# RL-PLUS on generated word problems. For GSM8K, add:
#   --dataset_name openai/gsm8k --dataset_config main --max_completion_length 160
#   --num_generations 2 --gradient_accumulation_steps 3 --learning_rate 1e-5
method: rl_plus
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: word_problems
output_dir: runs/rl_plus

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
