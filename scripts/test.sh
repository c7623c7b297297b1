#!/usr/bin/env bash
# Installs what the tests need into .venv, then runs ruff, mypy and pytest. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh" test
scripts/lint.sh
pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet "$@"
