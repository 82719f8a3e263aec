#!/bin/sh
# Starts this bundle's @TASK@ run on this machine. `--help` lists the options.
set -eu
here=$(dirname "$0")
llvm=$(mktemp -d)
trap 'rm -rf "$llvm"' EXIT
trap 'exit 130' HUP INT TERM
# What follows `--` is the user's own command.
options=" $* "
case "@LIST@${options%% -- *} " in
  *" --help "* | manifest*" --no-llvm "*) ;;
  *)
    if [ ! -e "$here/llvm.tar.xz" ]; then
      :
    elif command -v xz >/dev/null; then
      tar -xJf "$here/llvm.tar.xz" -C "$llvm"
    else
      python3 -W ignore -m tarfile -e "$here/llvm.tar.xz" "$llvm"
    fi
    ;;
esac
"$here/bin/offramp-runner" @TASK@ "$here/@LIST@.json" --llvm "$llvm" "$@"
