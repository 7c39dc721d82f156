#!/usr/bin/env bash
# Packs the GPU check with this Node, for a machine that has no Node and no network. dist/ must be current.
set -euo pipefail
cd "$(dirname "$0")/.."

archive=build/gpu-check.tar.xz
node=$(node -p process.execPath)
dependencies=$(npm ls --omit=dev --all --parseable | tail -n +2 | xargs -d '\n' realpath --no-symlinks --relative-to=.)
mkdir -p build
# gzip would leave it a third larger, and uploads to rented GPUs are often capped.
tar --create --use-compress-program 'xz -2 --threads=0' --file "$archive" \
  --transform 's,^,gpu-check/,' --exclude '*.map' --exclude '*.d.*ts' \
  package.json dist native scripts/gpu_check.py scripts/fp8_inputs.py \
  --files-from - --directory "$(dirname "$node")" "$(basename "$node")" <<<"$dependencies"
echo "Unpack $archive ($(du -h "$archive" | cut -f1)) there, and run: gpu-check/node gpu-check/dist/gpu-check/main.js"
