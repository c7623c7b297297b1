#!/usr/bin/env bash
# Installs stepline into .venv and runs the demo: on the GPUs if there are any, else on the CPU.
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""
stepline run configs/demo.yaml --overwrite "$@"
python - <<'PYTHON'
import json

with open("configs/demo/queries.jsonl") as queries, open("configs/demo/results.jsonl") as results:
    for query, result in zip(queries, results):
        print(f"\n in: {json.loads(query)['input']}\nout: {json.loads(result)['output']}")
PYTHON
