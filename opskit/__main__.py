"""`python -m opskit`: check the operators on this machine, or run one of the commands."""

import argparse
import sys

from opskit.cli import check, housekeeping, launcher


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m opskit", description=__doc__)
    parser.set_defaults(run=lambda _: check.check())
    commands = parser.add_subparsers(title="commands")

    info = commands.add_parser("info", help="print versions, threads, GPU and cache")
    info.set_defaults(run=lambda _: housekeeping.info())

    warm = commands.add_parser("warm", help="compile kernels ahead, as for a container's image")
    warm.add_argument("operators", nargs="*", help="default: all that `accelerate` needs")
    warm.set_defaults(run=lambda args: housekeeping.warm(args.operators))

    run = commands.add_parser("run", help="run a script with NumPy accelerated")
    manner = run.add_mutually_exclusive_group()  # a fused step gives opskit's bits
    manner.add_argument("--exact", action="store_true", help="change no number in any result")
    manner.add_argument("--fuse", action="store_true", help="also fuse it, and what it calls")
    run.add_argument("script", nargs=argparse.PARSER)  # with its arguments, a `--` included
    run.set_defaults(run=lambda x: launcher.run(x.script[0], x.script[1:], x.exact, x.fuse))

    cache = commands.add_parser("cache", help="`cache clear` empties the kernel cache")
    cache.add_argument("action", choices=["clear"])
    cache.set_defaults(run=lambda _: housekeeping.clear_cache())

    args = parser.parse_args()
    return int(args.run(args) or 0)


if __name__ == "__main__":
    sys.exit(main())
