#!/usr/bin/env bash
# Installs the last commit as users do, from a wheel and from git, and runs a first job with each.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# pip and build stay out of the environment that is tried, where they could stand in for a missing requirement.
"${PYTHON:-python3}" -m venv tools
"${PYTHON:-python3}" -m venv --without-pip fresh
tools/bin/pip install --quiet build

try() {
    tools/bin/pip --python fresh/bin/python install --quiet --no-compile "${TORCH:-torch==2.13.0}" "$2"
    fresh/bin/stepline init "$1"
    fresh/bin/stepline run "$1/job.yaml"
    test -s "$1/results.jsonl"
    for template in recordings judge transformer; do
        fresh/bin/stepline init "$1/$template" --template $template
        diff -r "source/pipeline/tools/templates/$template" "$1/$template"
    done
    test -e fresh/lib/python*/site-packages/stepline/py.typed
    tools/bin/pip --python fresh/bin/python uninstall --quiet --yes stepline
}

git clone --quiet "$project" source
tools/bin/python -m build --quiet source # The wheel is built from the sdist, so this tries both.
try from-wheel "$PWD"/source/dist/stepline-*.whl
try from-git "git+file://$project"
