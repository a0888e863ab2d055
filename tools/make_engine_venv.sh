#!/usr/bin/env bash
# Usage: make_engine_venv.sh FOLDER ENGINE==VERSION
# Keeps a virtual environment in FOLDER with an inference engine, pytest, and those of the engine's requirements that it
# needs without a GPU. pip runs only when the engine or this script has changed.
set -euo pipefail

venv=$1
engine=$2
installed=$venv/installed-engine.txt
gpu_kernels='^(sgl-|sglang-kernel|flashinfer|humming|nvidia-(cutlass|cudnn-frontend|mathdx)|nvshmem|quack|tilelang|tml-|'
gpu_kernels+='tokenspeed|torch_memory_saver|cuda-toolkit|PyNvVideoCodec)'

wanted="$engine $(cksum <"$0")"
[[ -f $installed && $(<"$installed") == "$wanted" ]] && exit

echo "Installing $engine into $venv"
python3 -m venv --clear "$venv"
install=("$venv/bin/python" -m pip install --disable-pip-version-check --no-compile --no-warn-conflicts)
"${install[@]}" --no-deps "$engine"
"$venv/bin/python" -c 'import importlib.metadata as m, sys; print(*m.requires(sys.argv[1]), sep="\n")' "${engine%%==*}" |
  grep -vE "extra ==|$gpu_kernels" >"$venv/requirements.txt"
"${install[@]}" -r "$venv/requirements.txt" pytest rich
echo "$wanted" >"$installed"
