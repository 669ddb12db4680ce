"""`python -m opskit`: check the operators on this machine, or run one of the commands."""

import argparse
import sys

from opskit.cli import check, housekeeping


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m opskit", description=__doc__)
    parser.set_defaults(run=lambda _: check.check())
    commands = parser.add_subparsers(title="commands")

    info = commands.add_parser("info", help="print versions, threads, GPU and cache")
    info.set_defaults(run=lambda _: housekeeping.info())

    cache = commands.add_parser("cache", help="`cache clear` empties the kernel cache")
    cache.add_argument("action", choices=["clear"])
    cache.set_defaults(run=lambda _: housekeeping.clear_cache())

    args = parser.parse_args()
    return int(args.run(args) or 0)


if __name__ == "__main__":
    sys.exit(main())
