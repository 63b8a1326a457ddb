import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from forking import GPT2, forked_programs

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
MODEL = "distilbert/distilgpt2"
PROMPTS = ["The capital of France is", "Once upon a time, in a small town by the sea,", "Python"]
TOKENS = 8


@pytest.fixture
def unsharded():
    """The greedy tokens that the whole model adds to each prompt."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL)
    except (ImportError, OSError) as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{MODEL} cannot be fetched: {error}")
    torch.set_num_threads(1)
    expected = {}
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=TOKENS, do_sample=False)
        expected[prompt] = tokens[0, given.input_ids.shape[1] :].tolist()
    return expected


@pytest.mark.timeout(400)
def test_two_ranks_choose_the_tokens_of_the_unsharded_model(unsharded):
    launcher = [sys.executable, "-m", "aiocoll", "run", "-n", "2"]
    with forked_programs(*GPT2, torch=True, children=True):
        done = subprocess.run(
            [*launcher, EXAMPLE, "--tokens", str(TOKENS), *PROMPTS],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=200,
        )
    assert done.returncode == 0, done.stderr
    answers = [json.loads(line[line.index("{") :]) for line in done.stdout.splitlines()]
    assert {answer["prompt"]: answer["tokens"] for answer in answers} == unsharded
