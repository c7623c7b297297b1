#!/usr/bin/env bash
# Installs what the tests need into .venv, then runs ruff, mypy and pytest. Arguments go to pytest.
# Without any, it also tries the ways of installing. `--sweeps` runs the cases that are left out for time.
set -euo pipefail
# Few of the installed modules are ever imported. Compile only those, and only once for all the tests' processes.
export PIP_COMPILE=false
unset PYTHONDONTWRITEBYTECODE

# Installing takes one core, and the tests often wait. The other checks run in what that leaves.
trap wait EXIT
{ [ $# -gt 0 ] || "$(dirname "$0")/test_install.sh"; } &
installs=$!
source "$(dirname "$0")/environment.sh" test
nice scripts/lint.sh &
lint=$!
pytest --numprocesses auto --maxprocesses 8 --quiet "$@"
wait $installs
wait $lint
