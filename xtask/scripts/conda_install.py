"""Installs packages from conda-forge into a folder. xtask runs this with py-rattler."""

import argparse
import asyncio
import os
from pathlib import Path

import rattler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--prefix", type=Path, required=True)
parser.add_argument("--downloads", type=Path, required=True)
parser.add_argument("--no-deps", action="store_true")
parser.add_argument("specs", nargs="+", type=rattler.MatchSpec)
arguments = parser.parse_args()


async def main():
    client = rattler.Client.default_client()
    records = await rattler.solve(
        ["conda-forge"],
        arguments.specs,
        gateway=rattler.Gateway(arguments.downloads / "repodata", client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    if arguments.no_deps:
        records = [it for it in records if any(spec.matches(it) for spec in arguments.specs)]
    await rattler.install(
        records,
        arguments.prefix,
        cache_dir=arguments.downloads / "packages",
        client=client,
        execute_link_scripts=False,
        show_progress=False,
    )


asyncio.run(main())
# rattler's worker threads can still call into Python while it shuts down, which crashes
# about one run in twenty. The work is done, so leave without that shutdown.
os._exit(0)
