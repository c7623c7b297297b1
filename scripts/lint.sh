#!/usr/bin/env bash
# Ruff on all code; mypy and the import rules of pyproject.toml on the source.
set -euo pipefail
cd "$(dirname "$0")/.."
ruff check .
ruff format --check .
mypy

# import-linter reads a package from one folder, so it gets a folder of links to all three.
links=$(mktemp -d)
trap 'rm -rf "$links"' EXIT
mkdir "$links/stepline"
ln -s "$PWD"/pipeline/* "$PWD/workers" "$PWD/ipc" "$links/stepline"
PYTHONPATH=$links lint-imports --no-cache --no-logo
