#!/bin/bash
# Fills the corpora of mil_text and mlpackage from a folder that MILANE_SIM_RECORD has written.
set -euo pipefail
shopt -s nullglob
corpus="$(dirname "$0")/corpus"
mkdir -p "$corpus/mil_text" "$corpus/mlpackage"

for package in "$1"/*.mlpackage; do
    data="$package/Data/com.apple.CoreML"
    cat "$data/model.mlmodel" <(printf WEIGHTS) "$data/weights/weight.bin" \
        >"$corpus/mlpackage/$(basename "$package")"
done
for text in "$1"/*/model.mil; do
    folder=$(dirname "$text")
    blobs=("$folder"/weights/*)
    cat <(sed -E 's|weights/[^"]+|weights/w.bin|' "$text") <(printf WEIGHTS) "${blobs[@]:0:1}" \
        >"$corpus/mil_text/$(basename "$folder")"
done
