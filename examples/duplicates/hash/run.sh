#!/usr/bin/env bash
# Body: a file with a list of files. Writes their hashes beside it.
set -euo pipefail

xargs -0 sha256sum -z -- <"$1" >"$1.sums"
