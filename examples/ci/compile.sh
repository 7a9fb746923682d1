#!/usr/bin/env bash
# Compile through the REST API with curl and jq alone, for an ONNX file that holds its own weights.
#   ENGINESMITH_SERVER=URL [ENGINESMITH_TOKEN=...] compile.sh MODEL.onnx INPUTS.npz TARGET PRECISION BUNDLE.tgz
set -euo pipefail
onnx=$1 npz=$2 target=$3 precision=$4 output=$5

# The token goes through a pipe, where the process list does not show it.
api() {
  local body path=$1
  shift
  body=$(curl --silent --show-error --fail-with-body --location --retry 5 \
    --header @<(if [ -n "${ENGINESMITH_TOKEN:-}" ]; then echo "Authorization: Bearer $ENGINESMITH_TOKEN"; fi) \
    "$@" "${ENGINESMITH_SERVER%/}/v1/$path") || { echo "$body" >&2; return 1; }
  echo "$body"
}

sha256() { sha256sum < "$1" | cut -d ' ' -f 1; }

upload() {
  api "blobs/$2" --head > /dev/null 2>&1 || api "blobs/$2" --globoff --upload-file "$1" > /dev/null
}

onnx_hash=$(sha256 "$onnx") npz_hash=$(sha256 "$npz")
upload "$onnx" "$onnx_hash"
upload "$npz" "$npz_hash"

request=$(jq --null-input --arg name "${onnx##*/}" --arg onnx "$onnx_hash" --arg npz "$npz_hash" \
  --arg target "$target" --arg precision "$precision" '$ARGS.named')
job=$(api jobs --header 'Content-Type: application/json' --header "Idempotency-Key: $(date +%s)-$$-$RANDOM" \
  --data-binary "$request")
id=$(jq --raw-output .id <<< "$job")

# Each request for the log waits for new lines, and the last page says that the job has ended.
page='{"next": 0, "finished": false}'
until jq --exit-status .finished <<< "$page" > /dev/null; do
  page=$(api "jobs/$id/logs?after=$(jq .next <<< "$page")&wait=20")
  jq --raw-output '.lines[] | gsub("\\p{Cc}"; " ")' <<< "$page" >&2
done

job=$(api "jobs/$id")
if [ "$(jq --raw-output .state <<< "$job")" != succeeded ]; then
  jq '{id, state, error}' <<< "$job" >&2
  exit 1
fi

mkdir -p -- "$(dirname -- "$output")"
trap 'rm -f -- "$output.part"' EXIT
api "jobs/$id/artifact" --output "$output.part" > /dev/null
if [ "$(sha256 "$output.part")" != "$(jq --raw-output .artifact.sha256 <<< "$job")" ]; then
  echo "the download does not match its SHA-256; run this again" >&2
  exit 1
fi
mv -- "$output.part" "$output"
