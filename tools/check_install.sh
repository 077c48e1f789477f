#!/usr/bin/env bash
# Installs a built wheel, and the project from its git URL, outside the checkout, and trains with each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone -q "$root" source
"$python" -m build --wheel --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source
"$python" -m venv venv
install() { venv/bin/python -m pip install -q -c "$root/constraints.txt" "$@"; }
engine=$scratch/venv/bin/engine

train_in() {
  "$engine" init "$1"
  (cd "$1" && "$engine" train config.yaml --work-dir run 2>&1 | tail -n 1 && "$engine" verify run)
}

echo "== The wheel, with the core dependencies alone"
install dist/*.whl
venv/bin/python -c 'import engine, importlib.resources as r; assert r.files(engine).joinpath("py.typed").is_file()'
train_in from-wheel

echo "== The git URL, with the extra plot"
venv/bin/python -m pip uninstall -q -y trainer-engine
# Older pips refuse a URL without a host.
path=$("$python" -c 'import sys, urllib.parse; print(urllib.parse.quote(sys.argv[1]))' "$root")
install "trainer-engine[plot] @ git+file://localhost$path"
train_in from-git
(cd from-git && "$engine" plot run --out curves.png && test -s curves.png)
