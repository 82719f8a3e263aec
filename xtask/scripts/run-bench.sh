#!/bin/sh
# Compares offramp with LLVM's runtime on this machine. `--help` lists the options.
set -eu
here=$(dirname "$0")
llvm=$(mktemp -d)
trap 'rm -rf "$llvm"' EXIT
trap 'exit 130' HUP INT TERM
case " $* " in
  *" --no-llvm "* | *" --help "*) ;;
  *)
    if command -v xz >/dev/null; then
      tar -xJf "$here/llvm.tar.xz" -C "$llvm"
    else
      python3 -W ignore -m tarfile -e "$here/llvm.tar.xz" "$llvm"
    fi
    ;;
esac
"$here/bin/offramp-runner" bench "$here/manifest.json" --llvm "$llvm" "$@"
