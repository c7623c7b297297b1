#!/usr/bin/env bash
# Installs what the tests need into .venv, then runs ruff, mypy and pytest. Arguments go to pytest.
# Without any, it also tries the ways of installing. `--sweeps` runs the cases that are left out for time.
set -euo pipefail
source "$(dirname "$0")/environment.sh" test
scripts/lint.sh &
[ $# -gt 0 ] || scripts/test_install.sh
wait $!
pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet "$@"
