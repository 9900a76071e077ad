"""What the tests of the whole flow share."""

import json
import os
import subprocess
import sys

from tests.support.processes import PATIENCE
from tests.support.project import SUPPORT

LEARNS = (
    f"rewards={SUPPORT}/rewards.py:digits",
    *("train.steps=15", "train.learning_rate=1e-2", "rollout.group_size=16", "data.holdout=0.4"),
)
_LOAD = """
import json, sys, mlflow
uri, messages = "models:/" + sys.argv[1], [{"role": "user", "content": sys.argv[2]}]
pipeline = mlflow.transformers.load_model(uri)
direct = pipeline(messages, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]
(served,) = mlflow.pyfunc.load_model(uri).predict({"messages": messages, "max_tokens": 12, "temperature": 1e-5})
print(json.dumps({"transformers": direct, "pyfunc": served["choices"][0]["message"]["content"]}))
"""


def load_by_alias(tracking_uri, alias, question, cwd):
    """Return the model's greedy answer through each of MLflow's loaders, from a fresh process with no hub."""
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracking_uri, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", "-c", _LOAD, alias, question]
    done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
