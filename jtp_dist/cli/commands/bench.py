import argparse

from jtp_dist.bench import suite
from jtp_dist.cli import flags, output
from jtp_dist.runtime.world import World


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any of {', '.join(suite.NAMES)} (default: {', '.join(suite.USUAL)})",
    )
    parser.add_argument(
        "--base", action="append", default=[], choices=suite.BASES, help="use this base's shapes (default: both bases)"
    )
    parser.add_argument("--device", **flags.SHARED["device"])
    parser.add_argument("--quick", action="store_true", help="use tiny sizes, only to check that the benchmarks run")
    flags.add_json(parser)


def main(args: argparse.Namespace, world: World) -> int:
    results = suite.run(args.names, args.device, args.base, args.quick)
    if args.json:
        output.document({"benchmarks": [result.model_dump() for result in results]})
    else:
        print(suite.table(results))
    return 0
