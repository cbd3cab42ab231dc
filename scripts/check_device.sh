#!/usr/bin/env bash
# Installs advjax for this machine, then runs the device tests and the benchmarks on it.
#   scripts/check_device.sh cuda|cuda13|tpu|cpu [ASSETS [PEERS_PYTHON]]
# docs/benchmarks.md describes the last two. The figures go to device-report/.
set -euo pipefail
kind=${1:?give cuda, cuda13, tpu or cpu}
assets=${2:+$(realpath "$2")}
peers=${3:+$(realpath --no-symlinks "$3")}
cd "$(dirname "$0")/.."

extras=test
[[ $kind == cpu ]] || extras+=",$kind"
python3 -m venv ".venv-$kind"
source ".venv-$kind/bin/activate"
pip install --quiet --constraint constraints.txt --editable ".[$extras]"

# Naming the platform makes JAX fail, where it would otherwise fall back to the CPU.
export JAX_PLATFORMS=${kind%13} XLA_PYTHON_CLIENT_PREALLOCATE=false
[[ $kind == cpu ]] || JAX_PLATFORMS+=,cpu
mkdir -p device-report
python -c "import jax; jax.print_environment_info()" | tee device-report/machine.txt

# In one process, since a TPU admits only one. A failure is reported, and the benchmarks still run.
status=0
tests=${TESTS:-tests/test_device.py tests/core tests/engine tests/attacks tests/certify tests/training
  tests/evaluation/test_verdict.py tests/detectors/test_mutation.py}
ADVJAX_ASSETS=$assets pytest $tests | tee device-report/tests.txt || status=$?

python scripts/benchmark/scaling.py ${SCALING:-} | tee device-report/scaling.md
if [[ $assets ]]; then
  python scripts/benchmark/catalogue.py --assets "$assets" --quick \
    --record device-report/catalogue.json --page device-report/catalogue.md
fi
if [[ $peers ]]; then
  python scripts/benchmark/verdict.py --assets "$assets" --peers "$peers" | tee device-report/verdict.md
  python scripts/benchmark/run.py --assets "$assets" --peers "$peers" \
    --record device-report/peers.json --page device-report/peers.md
fi
exit $status
