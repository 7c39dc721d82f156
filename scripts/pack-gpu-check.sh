#!/usr/bin/env bash
# Packs the GPU check with this Node, for a machine that has no Node and no network. dist/ must be current.
set -euo pipefail
cd "$(dirname "$0")/.."

archive=build/gpu-check.tar.gz
dependencies=$(npm ls --omit=dev --all --parseable | tail -n +2 | xargs -d '\n' realpath --no-symlinks --relative-to=.)
mkdir -p build
# Uploads to rented GPUs are often capped, so symbols, types and documents stay behind.
strip -o build/node "$(node -p process.execPath)"
trap 'rm build/node' EXIT
tar --create --use-compress-program 'gzip -9' --file "$archive" --transform 's,^,gpu-check/,' \
  --exclude '*.map' --exclude '*.ts' --exclude '*.[cm]ts' --exclude '*.md' \
  package.json dist native scripts/gpu_check.py scripts/fp8_inputs.py --files-from - --directory build node \
  <<<"$dependencies"
echo "Unpack $archive ($(du -h "$archive" | cut -f1)) there, and run: gpu-check/node gpu-check/dist/gpu-check/main.js"
