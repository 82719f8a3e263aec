#!/bin/sh
# Runs offramp's tests on every GPU of this machine. `--help` lists the options.
here=$(dirname "$0")
exec "$here/bin/offramp-runner" test "$here/manifest.json" "$@"
