"""Answers a dataset's questions with Ray Data, on an engine that is running.

draftwood serve --config examples/cpu.yaml    # first
python examples/ray_data.py smol              # then, with `pip install "ray[data]"`
"""

import sys

import ray

import draftwood


class Answer:
    def __init__(self, handle):
        self.handle = handle

    def __call__(self, batch):
        conversations = [[{"role": "user", "content": question}] for question in batch["question"]]
        results = self.handle.chat(conversations, per_prompt={"seed": batch["id"]}, max_tokens=24)
        return batch | {"answer": [result.text for result in results]}


handle = draftwood.connect(sys.argv[1])  # This also joins the engine's Ray cluster.
lands = ["Peru", "Egypt", "India", "France", "Canada"]
questions = ray.data.from_items([{"id": n, "question": f"Name a river in {land}."} for n, land in enumerate(lands)])
# The actors only wait for the engine, so they need no CPU. With two of them, it has work while one batch ends.
answers = questions.map_batches(
    Answer, fn_constructor_args=(handle,), batch_size=64, compute=ray.data.ActorPoolStrategy(size=2), num_cpus=0
)
for row in sorted(answers.take_all(), key=lambda row: row["id"]):
    print(f"{row['question']} {row['answer']!r}")
