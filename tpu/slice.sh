#!/usr/bin/env bash
# Manages one Cloud TPU slice for this checkout. README.md in this folder is the guide.
set -euo pipefail
usage() {
    echo "usage: tpu/slice.sh create | install | run SCRIPT [ARG...] | persist SCRIPT [ARG...] | delete" >&2
    exit 2
}
[ $# -gt 0 ] || usage
root=$(cd "$(dirname "$0")/.." && pwd)
name=${TPU_NAME:-jaxops}
type=${ACCELERATOR_TYPE:-v5litepod-4}
where=(--project="${PROJECT_ID:?set PROJECT_ID}" --zone="${ZONE:?set ZONE}")

vm() { gcloud compute tpus tpu-vm "$@" "${where[@]}"; }
state() { vm describe "$name" --format='value(state)' 2>/dev/null || true; }

create() {
    case $type in
        v6e-*) runtime=v2-alpha-tpuv6e ;;
        v5p-*) runtime=v2-alpha-tpuv5 ;;
        v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
        *) runtime=tpu-ubuntu2204-base ;;
    esac
    vm create "$name" --accelerator-type="$type" --version="${RUNTIME_VERSION:-$runtime}" ${SPOT:+--spot}
}

# Copies the last commit to every host. The VM's own Python is older than jaxops needs, so uv fetches one.
install() {
    local folder
    folder=$(mktemp -d)
    git -C "$root" archive --prefix=jaxops/ --output="$folder/jaxops.tar" HEAD
    vm scp "$folder/jaxops.tar" "$name:" --worker=all
    rm -r "$folder"
    vm ssh "$name" --worker=all --command="tar -xf jaxops.tar && cd jaxops && python3 -m pip install uv &&
        python3 -m uv venv --allow-existing --python 3.12 && python3 -m uv pip install -e '.[tpu,gcs,orbax]'"
}

run() {
    [ $# -gt 0 ] || usage
    vm ssh "$name" --worker=all --command="cd jaxops && .venv/bin/python $(printf '%q ' "$@")"
}

delete() { vm delete "$name" --quiet; }

# A preempted slice cannot be restarted, so it is made again. Any other failure is the script's own.
persist() {
    until run "$@"; do
        sleep "${SETTLE_SECONDS:-60}"
        [ "$(state)" = PREEMPTED ] || exit 1
        delete
        create
        install
    done
}

case $1 in
    create | install | run | persist | delete) "$@" ;;
    *) usage ;;
esac
