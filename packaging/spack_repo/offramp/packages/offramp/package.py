# Builds offramp from the clone that holds this file. docs/installing.md has the commands.

from pathlib import Path

from spack_repo.builtin.build_systems.generic import Package

from spack.package import *


class Offramp(Package):
    """An OpenMP GPU offload runtime that replaces LLVM's libomptarget, with no rebuild."""

    git = Path(__file__).resolve().parents[5].as_uri()

    license("Apache-2.0 OR MIT")

    version("main", branch="main")

    requires("platform=linux")

    depends_on("c", type="build")
    depends_on("rust@1.95:", type="build")
    # xtask runs `strip`.
    depends_on("binutils", type="build")

    sanity_check_is_file = ["bin/offramp", "lib/offramp/libofframp_preload.so"]

    def install(self, spec, prefix):
        cargo = which("cargo", required=True)
        cargo.add_default_env("CARGO_BUILD_JOBS", str(make_jobs))
        # In lib/offramp, the libraries do not replace LLVM's for the other programs of a view.
        layout = ["--prefix", prefix, "--libdir", "lib/offramp"]
        cargo("run", "--locked", "--package", "xtask", "--", "install", *layout)

    def test_preload(self):
        """Check that a program under `offramp run` has offramp's runtime loaded."""
        offramp = Executable(self.prefix.bin.offramp)
        maps = offramp("run", "cat", "/proc/self/maps", output=str)
        assert "/lib/offramp/libomptarget.so" in maps
