#!/usr/bin/env bash
# Installs the last commit as users do, from a wheel and from git, each in a fresh environment, and runs a first job.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

try() {
    python -m venv --without-pip "$1"
    pip --python "$1/bin/python" install --quiet --no-compile "${TORCH:-torch==2.13.0}" "$2"
    "$1/bin/stepline" init "$1/job"
    "$1/bin/stepline" run "$1/job/job.yaml"
    test -s "$1/job/results.jsonl"
    test -e "$1"/lib/python*/site-packages/stepline/py.typed
}

git clone --quiet "$project" source
python -m build --quiet source  # The wheel is built from the sdist, so this tries both.
try from-wheel "$PWD"/source/dist/stepline-*.whl &
try from-git "git+file://$project"
wait $!
