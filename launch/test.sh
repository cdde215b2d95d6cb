#!/usr/bin/env bash
# Sets up a virtual environment and runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"
set_up dev

cd "$root"
exec python -m pytest --numprocesses auto --maxprocesses 12 --dist loadgroup "$@"
