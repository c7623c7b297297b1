#!/usr/bin/env bash
# Ruff on all code, and mypy on the source.
set -euo pipefail
cd "$(dirname "$0")/.."
ruff check .
ruff format --check .

# mypy cannot follow setup.cfg's package_dir, so it reads a copy laid out as installed.
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
cp -rp pipeline "$tree/stepline"
cp -rp workers ipc "$tree/stepline"
project=$PWD
cd "$tree"
mypy --config-file "$project/pyproject.toml" --cache-dir "$project/.mypy_cache" stepline
