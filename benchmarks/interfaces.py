"""Times whole commands, start-up included, through Python, `trl-ext` and `accelerate launch`. For Linux.

python benchmarks/interfaces.py [--only 'Evaluation|accelerate'] [--every_way]
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tiny_jobs import Inputs, Size, command_line

HERE = Path(__file__).resolve().parent
PYTHON, COMMAND, LAUNCHER = "Python", "`trl-ext`", "`accelerate launch`"
SIZES = {"small": Size(completion=16, turns=2, data=200), "large": Size(prompt=3, data=20_000)}
METHODS = "RL-PLUS, RePO, EI and dynamic sampling, with a checkpoint"

# What a user would write. Each script finds its arguments in `given`.
TRAIN = """
from trl_ext import DynamicSampling, GRPOTrainer, training_states
from trl_ext.data import load_problems
from trl_ext.envs.factory import env_factory, reward_named
from trl_ext.presets import config_class_for

model, rewards = given.pop("model_name_or_path"), list(map(reward_named, given.pop("reward_funcs")))
rows = load_problems(given.pop("dataset_name")) if "dataset_name" in given else training_states(given.pop("train_size"))
env = env_factory(given.pop("env")) if "env" in given else None
plugins = [DynamicSampling()] if given.pop("dynamic_sampling", False) else []
config = config_class_for(given.pop("method", []))(model_init_kwargs={"dtype": given.pop("dtype")}, **given)
trainer = GRPOTrainer(model, rewards, config, rows, env=env, plugins=plugins)
trainer.train(config.resume_from_checkpoint)
trainer.save_model()
"""
BUILD = """
from trl_ext.data import read_trajectories
from trl_ext.methods.rapo.buffer import write_buffer

write_buffer(read_trajectories(given["file"]), given["output_dir"], given["encoder"])
"""
GRADE = """
from trl_ext.rewards import math_reward

rows = [json.loads(line) for line in open(given["file"])][: given["count"]]
math_reward([row["trace"] for row in rows], [row["answer"] for row in rows])
"""


def script(code, **given):
    return [sys.executable, "-c", f"import json, sys\ngiven = json.loads(sys.argv[1])\n{code}", json.dumps(given)]


def installed(name, *arguments, **flags):
    program = shutil.which(name, path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])) or name
    return [program, *map(str, arguments), *(f"--{flag}={value}" for flag, value in flags.items())]


@dataclass
class Bench:
    """Runs jobs at one size. Each job's method gives its command, which writes into `output`."""

    inputs: Inputs
    size: Size
    folder: Path

    def run(self, job, way):
        """Seconds on the clock, and the peak megabytes of the largest process."""
        output = self._output(job, way)
        command = JOBS[job][0](self, way, output)
        paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        # With a cache of its own, each command converts its data, as a first run does.
        environment = os.environ | {"PYTHONPATH": paths, "HF_DATASETS_CACHE": f"{output}-cache"}
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
            if process.returncode:
                log.seek(0)
                raise RuntimeError(f"{job} failed through {way}:\n{log.read()[-3000:]}")
        return seconds, usage.ru_maxrss / 1024

    def _output(self, job, way):
        return self.folder / re.sub(r"\W+", "_", f"{job} {way}")

    def _result_of(self, job):
        """It is run now if `--only` left it out."""
        if not self._output(job, COMMAND).exists():
            self.run(job, COMMAND)
        return self._output(job, COMMAND)

    def train(self, way, output, feature="GRPO", **settings):
        recipe = self.inputs.recipe(feature, self.size, output, **settings)
        if way == PYTHON:
            return script(TRAIN, **recipe)
        if way == LAUNCHER:
            recipe["gradient_accumulation_steps"] //= 2  # the two processes share the same batch
        file = output.with_suffix(".yaml")
        file.write_text(json.dumps(recipe))
        if way == COMMAND:
            return installed("trl-ext", "train", file)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        recipes = HERE.parent / "recipes"
        flags = {"config_file": recipes / "accelerate/ddp.yaml", "num_processes": 2, "main_process_port": port}
        return [*installed("accelerate", "launch", **flags), str(recipes / "train.py"), str(file)]

    def methods(self, way, output, **settings):
        combined = {"method": ["rl_plus", "repo", "ei"], "save_strategy": "steps", "save_steps": 2}
        return self.train(way, output, "Dynamic sampling", **combined, **settings)

    def resume(self, way, output):
        checkpoint = self._result_of(METHODS) / "checkpoint-2"
        return self.methods(way, output, max_steps=3, resume_from_checkpoint=str(checkpoint))

    def rapo(self, way, output):
        return self.train(way, output, "RAPO", step_buffer=str(self._result_of("Buffer building")))

    def build(self, way, output):
        file, flags = self.inputs.trajectories(self.size), {"encoder": self.inputs.model, "output_dir": str(output)}
        return script(BUILD, file=file, **flags) if way == PYTHON else installed("trl-ext", "buffer", file, **flags)

    def evaluate(self, way, output):
        size, model, file = self.size, self.inputs.model, self.inputs.problems(self.size)
        flags = {"eval_size": size.data // 100, "num_samples": 2, "max_completion_length": size.completion}
        flags |= {"use_cpu": True, "dtype": "float32", "output_dir": str(output)}
        if way == PYTHON:
            return script("import trl_ext; trl_ext.evaluate(**given)", model=model, dataset=file, **flags)
        return installed("trl-ext", "eval", model_name_or_path=model, dataset_name=file, **flags)

    def compare(self, way, output):
        folder = str(self._result_of("Evaluation"))
        if way == PYTHON:
            return script("import trl_ext; trl_ext.compare(**given)", first=folder, second=folder)
        return installed("trl-ext", "eval", "--compare", folder, folder)

    def plot(self, way, output):
        folder = str(self._result_of("Evaluation"))
        if way == PYTHON:
            return script("from trl_ext.plots import plot; plot(**given)", runs=folder, output_dir=str(output))
        return installed("trl-ext", "plot", folder, output_dir=output)

    def load(self, way, output):
        code = "from trl_ext.data import load_problems; load_problems(**given)"
        return script(code, source=self.inputs.problems(self.size))

    def grade(self, way, output):
        return script(GRADE, file=self.inputs.problems(self.size), count=self.size.data // 10)


# The ways that run by default, and those that `--every_way` adds.
JOBS = {
    METHODS: (Bench.methods, [PYTHON, COMMAND, LAUNCHER], []),
    "Resuming, for one step": (Bench.resume, [COMMAND], [PYTHON, LAUNCHER]),
    "GRPO": (Bench.train, [], [PYTHON, COMMAND, LAUNCHER]),
    "StarPO-S on Sokoban": (partial(Bench.train, feature="StarPO-S"), [PYTHON], [COMMAND, LAUNCHER]),
    "Buffer building": (Bench.build, [COMMAND], [PYTHON]),
    "RAPO with search": (Bench.rapo, [COMMAND], [PYTHON, LAUNCHER]),
    "Evaluation": (Bench.evaluate, [COMMAND], [PYTHON]),
    "Comparison": (Bench.compare, [COMMAND], [PYTHON]),
    "Plotting": (Bench.plot, [COMMAND], [PYTHON]),
    "Loading": (Bench.load, [PYTHON], []),
    "Grading": (Bench.grade, [PYTHON], []),
}


def main(argv=None):
    parser = command_line(__doc__, "Evaluation|accelerate")
    parser.add_argument("--every_way", action="store_true", help="run each job in each way that it can be called")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args(argv)
    cases = [(job, way) for job, (_, usual, more) in JOBS.items() for way in usual + more * options.every_way]
    if not (cases := [case for case in cases if re.search(options.only, " ".join(case))]):
        parser.error("No case matches. Each is a job and a way, as in the table; `--every_way` adds more.")
    print(f"| Job | Through | {' | '.join(map(str.title, options.sizes))} |\n{'|---' * (len(options.sizes) + 2)}|")
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), options.samples)
        benches = [Bench(inputs, SIZES[name], Path(tempfile.mkdtemp(dir=folder))) for name in options.sizes]
        for job, way in cases:
            cells = ["{:.1f} s, {:.0f} MB".format(*bench.run(job, way)) for bench in benches]
            print(f"| {job} | {way} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
