#!/bin/sh
# Installs the last commit into clean environments, from a wheel and from a git URL, and predicts and trains in each.
#
#     sh tools/check_install.sh                            the Python of .python-version and the newest torch
#     sh tools/check_install.sh python3.10 'torch==2.5.*'  the oldest that we declare
set -eu
python=${1:-python$(cat "$(dirname "$0")/../.python-version")}
torch=${2:-torch}
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export DM3D_CACHE="$scratch/cache"
unset PYTHONPATH

check() {
    "$1/bin/pip" install --quiet "$torch" "$2"
    "$1/bin/dm3d" doctor
    "$1/bin/python" -c "import trimesh; trimesh.creation.cone(1, 2).export('cone.ply')"
    "$1/bin/dm3d" predict --weights modelnet40 cone.ply
    "$1/bin/dm3d" predict --weights shapenetpart cone.ply --out "$1/labelled"
    "$1/bin/dm3d" train --config demo --out "$1/run"
    rm -rf "$1"
}

"$python" -m venv wheel
wheel/bin/pip wheel --quiet --no-deps --wheel-dir . "git+file://$checkout"
check wheel ./dm3d_plugin-*.whl

"$python" -m venv git
check git "git+file://$checkout"
