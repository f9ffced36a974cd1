"""lm-eval on a multiple-choice task of our own, with every hub switched off."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.models.checkpoints import local_folder

# A question, its answer, and two wrong ones.
_QUESTIONS = [
    ("Which planet is nearest to the sun?", "Mercury", "Saturn", "the Moon"),
    ("What do bees make?", "honey", "cheese", "glass bottles"),
    ("Which is the capital of Japan?", "Tokyo", "Lima", "Reykjavík"),
    ("How many legs has a spider?", "eight", "six", "twenty-two"),
    ("What is frozen water called?", "ice", "steam", "crème brûlée"),
    ("Which language is spoken in Brazil?", "Portuguese", "Spanish", "日本語"),
    ("What is 7 times 8?", "56", "54", "78"),
    ("Which metal is liquid at room temperature?", "mercury", "iron", "gold"),
    ("Who wrote Hamlet?", "William Shakespeare", "Jane Austen", "Homer"),
    ("Which organ pumps blood?", "the heart", "the liver", "the skin"),
    ("Which is the largest ocean?", "the Pacific", "the Atlantic", "the Arctic"),
    ("What does a caterpillar become?", "a butterfly", "a frog", "a 🦔"),
]


def write_task(folder):
    rows = (
        {"question": question, "choices": sorted(choices), "answer": sorted(choices).index(choices[0])}
        for question, *choices in _QUESTIONS
    )
    (data := folder / "quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "quiz.yaml").write_text(json.dumps(task))


def evaluate(folder, back_end, arguments):
    """The task's two scores, each choice's log-likelihood, and whether each is the greedy continuation."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "home")}
    flags = ["--model", back_end, "--model_args", arguments, "--tasks", folder / "quiz.yaml", "--num_fewshot", "2"]
    flags += ["--batch_size", "4", "--device", "cpu", "--log_samples", "--output_path", output := folder / back_end]
    done = subprocess.run(
        [sys.executable, "-m", "lm_eval", *flags], env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    [results], [samples] = output.glob("*/results_*.json"), output.glob("*/samples_*.jsonl")
    scores = json.loads(results.read_text())["results"]["quiz"]
    answers = [answer for line in samples.read_bytes().splitlines() for answer in json.loads(line)["filtered_resps"]]
    likelihoods, are_greedy = zip(*answers, strict=True)
    return (scores["acc,none"], scores["acc_norm,none"]), [*map(float, likelihoods)], are_greedy


if __name__ == "__main__":  # With a model's name, and the address of a server that has it.
    name, url = sys.argv[1:]
    served = f"model={local_folder(name)},base_url={url}/v1/completions,tokenizer_backend=huggingface"
    with tempfile.TemporaryDirectory() as temporary:
        write_task(folder := Path(temporary))
        ours = evaluate(folder, "local-completions", served)
        theirs = evaluate(folder, "hf", f"pretrained={local_folder(name)},dtype=float32")
    for label, (scores, likelihoods, _) in ("Draftwood", ours), ("transformers", theirs):
        print(label, scores, f"log-likelihoods sum to {sum(likelihoods):.4f}")
    print(f"They differ by at most {max(abs(a - b) for a, b in zip(ours[1], theirs[1], strict=True)):.2g}.")
