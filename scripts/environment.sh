# Sourced by demo.sh and test.sh: makes .venv in the checkout, and installs the project with the extras in $1.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"
# TORCH picks another build, as for an older driver: any release from 2.11 works.
pip install --quiet "${TORCH:-torch==2.13.0}" --editable ".${1:+[$1]}"
