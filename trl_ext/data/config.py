"""What a recipe says about its data."""

from dataclasses import dataclass

from trl_ext.fields import setting

GENERATED_DATASET = "word_problems"


@dataclass
class DataConfig:
    dataset_name: str | None = setting(None, f"A benchmark, a Hub name, a file, or `{GENERATED_DATASET}`.")
    dataset_config: str | None = setting(None, "The configuration of a Hub dataset.")
    dataset_train_split: str | None = setting(None, "The split of a Hub dataset to train on; by default `train`.")
    dataset_test_split: str | None = setting(None, "The split to evaluate on, in place of held-out training rows.")
    eval_dataset_name: str | None = setting(None, "Another dataset to evaluate on.")
    eval_dataset_config: str | None = setting(None, "Its configuration.")
    train_size: int | None = setting(None, "How many problems to train on; by default all.")
    eval_size: int | None = setting(None, "How many problems to evaluate on, before and after training.")
    env: str | None = setting(None, "A game's name or an import path; or, as YAML, a mapping or a list of them.")
    eval_env: str | None = setting(None, "Another environment to evaluate in.")
    system_prompt: str | None = setting(None, "Opens each prompt.")
    prompt_template: str | None = setting(None, "Builds each problem from columns, as in `{passage} {question}`.")
    dataset_prompt_column: str | None = setting(None, "The column of problems, if the loader does not know its name.")
    dataset_answer_column: str | None = setting(None, "The column of answers, likewise.")
    dataset_answer_format: str | None = setting(None, "How to read answers that are numbers, if the loader asks.")
    dataset_trace_column: str | None = setting(None, "The column of worked solutions, likewise.")
    eval_dataset_prompt_column: str | None = setting(None, "The column of problems in `eval_dataset_name`.")
    eval_dataset_answer_column: str | None = setting(None, "The column of answers in `eval_dataset_name`.")
    eval_dataset_answer_format: str | None = setting(None, "How to read the numbers among them.")
