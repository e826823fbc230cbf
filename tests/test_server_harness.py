"""lm-evaluation-harness through the server, against its own transformers back end."""

import json
import os
import subprocess

import numpy as np
import pytest
from huggingface_hub import snapshot_download

import bankml

HARNESS = os.environ.get("BANKML_LM_EVAL_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HARNESS, reason="needs lm-eval; see .ci/run")]
QUESTIONS = [
    ("What is the capital of France?", ["Berlin", "Paris", "Madrid"], 1),
    ("Which of these is a fruit?", ["An apple", "A hammer", "A cloud"], 0),
    ("How many legs does a spider have?", ["Two", "Six", "Eight"], 2),
    ("What do bees make?", ["Honey", "Crème brûlée 🍮", "Steel"], 0),
    ("What is 17 times 3?", ["41", "51", "61"], 1),
    ("A long wait. " * 20 + "What melts into water?", ["Sand", "Wood", "Ice"], 2),
]
# In a process of its own, so that the harness's imports and caches stay out of the other tests.
SCORE = """
import json, sys
import lm_eval
from lm_eval.tasks import TaskManager

task, back_ends, out = json.loads(sys.argv[1])
found, manager = {}, TaskManager(include_defaults=False)
for model, arguments in back_ends.items():
    run = lm_eval.simple_evaluate(model, arguments, [dict(task)], batch_size=4, task_manager=manager)
    scores = [each for sample in run["samples"]["quiz"] for each in sample["filtered_resps"]]
    found[model] = run["results"]["quiz"]["acc,none"], scores
with open(out, "w") as file:
    json.dump(found, file)
"""


def test_the_harness_scores_a_task_as_it_does_with_transformers(smollm2, tmp_path):
    path, data, out = smollm2("F16"), tmp_path / "quiz.jsonl", tmp_path / "scores.json"
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    rows = (dict(zip(("question", "choices", "answer"), row, strict=True)) for row in QUESTIONS)
    data.write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    with bankml.serve(path, port=0, threads=1, context=2048) as server:
        served = {"model": server.model, "base_url": f"{server.url}/v1/completions", "tokenizer": folder}
        own = {"pretrained": folder, "dtype": "float32", "device": "cpu"}
        job = json.dumps([task, {"local-completions": served, "hf": own}, str(out)])
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        subprocess.run([HARNESS, "-P", "-c", SCORE, job], env=offline, check=True, timeout=900)
    (accuracy, ours), (expected, theirs) = json.loads(out.read_text()).values()
    ours, theirs = np.array(ours, float), np.array(theirs, float)
    print(f"accuracy {accuracy:.3f} and {expected:.3f}; largest difference {np.abs(ours - theirs).max():.4f}")
    assert accuracy == expected >= 0.5
    assert ours.shape == (3 * len(QUESTIONS), 2)  # the log-likelihood, and whether it is the greedy answer
    np.testing.assert_allclose(ours, theirs, atol=0.05)
