# Builds offramp from the checkout that holds this file. docs/installing.md has the commands.

package:
  name: offramp
  version: 0.1.0

source:
  path: ../..

build:
  number: 0
  skip: not linux
  script:
    # xtask looks for its results where cargo puts them when no target is named.
    - unset CARGO_BUILD_TARGET
    # In lib/offramp, the libraries do not replace LLVM's for the environment's other programs.
    - cargo run --locked --package xtask -- install --prefix "$PREFIX" --libdir lib/offramp

requirements:
  build:
    - ${{ compiler('c') }}
    - ${{ stdlib('c') }}
    - ${{ compiler('rust') }}
    # xtask runs `strip` by that name.
    - binutils

tests:
  - script:
      - offramp info
      - offramp run printenv LD_LIBRARY_PATH | grep /lib/offramp
      - offramp run cat /proc/self/maps | grep /lib/offramp/libomptarget.so
  - package_contents:
      bin: [offramp]
      include: [offramp/rpc.h]

about:
  summary: An OpenMP GPU offload runtime that replaces LLVM's libomptarget
  license: Apache-2.0 OR MIT
  license_file: [LICENSE-APACHE, LICENSE-MIT]
