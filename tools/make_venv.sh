#!/usr/bin/env bash
# Usage: make_venv.sh FOLDER [REQUIREMENT...]
# Keeps a virtual environment in FOLDER with pyproject.toml's dependencies, its `dev` extra and the given requirements.
# pip runs only when that list has changed.
set -euo pipefail

venv=$1
shift
installed=$venv/installed-requirements.txt

[[ -x $venv/bin/pip && -x $venv/bin/python ]] || { rm -f "$installed" && python3 -m venv "$venv"; }

wanted=$("$venv/bin/python" - "$(dirname "$0")/../pyproject.toml" "$@" <<'PYTHON'
import sys

if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib

with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)["project"]
# Pins come first, or pip downloads the newest version before it reads them.
print(*sys.argv[2:], *project["dependencies"], *project["optional-dependencies"]["dev"], sep="\n")
PYTHON
)
[[ -f $installed && $(<"$installed") == "$wanted" ]] && exit

echo "Installing Python packages into $venv"
mapfile -t requirements <<<"$wanted"
"$venv/bin/python" -m pip install --disable-pip-version-check "${requirements[@]}"
echo "$wanted" >"$installed"
