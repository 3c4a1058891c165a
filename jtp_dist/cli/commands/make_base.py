import argparse
from pathlib import Path

from jtp_dist.cli import flags, output
from jtp_dist.runtime.world import World


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder, or a Hub repo such as google/siglip-base-patch16-224"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the safetensors file to write")
    parser.add_argument("--seed", type=flags.at_least(0), default=0, help="the seed of the pool's weights (default: 0)")
    flags.add_json(parser)


def main(args: argparse.Namespace, world: World) -> int:
    from jtp_dist.model.standin import make_base

    make_base(args.source, args.out, args.seed)
    if args.json:
        output.document({"base": args.out.absolute()})
    else:
        print(f"Base: {args.out.absolute()}")
    return 0
