"""Installs packages from conda-forge into a folder. xtask runs this with py-rattler."""

import argparse
import asyncio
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
