"""Leaves the bytecode of what the tests import from large libraries, using two cores."""

import os
import subprocess
import sys

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
TORCH = "import torch.distributed.fsdp, torch.distributed.run, torch._inductor.compile_fx"
MODELS = "from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel"
OTHERS = "import aiocoll, fastapi, hypothesis, matplotlib.figure, ray, sklearn.datasets, trio"

with subprocess.Popen([sys.executable, "-c", f"{TORCH}; {MODELS}"]) as first:
    subprocess.run([sys.executable, "-c", OTHERS], check=True)
sys.exit(first.returncode)
