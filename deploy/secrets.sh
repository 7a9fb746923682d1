#!/bin/sh
# Write .env, beside docker-compose.yml, with a new random password for each server. It never replaces one.
set -eu
cd "$(dirname "$0")/.."

if [ -e .env ]; then
    echo "error: $PWD/.env exists, and the servers may already hold its passwords" >&2
    echo "hint: keep it; to start afresh, run 'docker compose down --volumes' and then remove it" >&2
    exit 2
fi

# Hex needs no quoting in a URL.
settings=$(
    for name in POSTGRES_PASSWORD REDIS_PASSWORD MINIO_PASSWORD; do
        password=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
        echo "$name=${password:?no random bytes could be read}"
    done
)
umask 077
echo "$settings" >.env
echo "wrote $PWD/.env" >&2
