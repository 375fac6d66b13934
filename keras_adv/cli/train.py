"""Train an image classifier adversarially, and write a run folder."""

import argparse
import dataclasses
import shlex
import sys
from pathlib import Path

from keras_adv.cli import arguments, memory, tables
from keras_adv.cli.arguments import fraction, positive, whole
from keras_adv.runs import architectures, cluster, recipes
from keras_adv.runs.trainer import Training

_KNOBS = ("ratio", "multiplier", "beta")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Defaults suit the data and the network, and are printed at the start."
    add = parser.add_argument
    add("--data", help="sample (default), a TFDS name, an IDX or image folder, or an .npz file")
    add("--model", help=f"{', '.join(architectures.BODIES)}, or a .keras or .h5 file")
    add("--attack", choices=recipes.ATTACKS, type=str.lower, help="none trains the baseline")
    arguments.add_threat(parser, "0.3 for MNIST, 0.1 for other grey images, 8/255 for colour")
    add("--steps", type=positive, help="of PGD")
    add("--objective", choices=recipes.OBJECTIVES, type=str.lower, help="default: mix")
    add("--ratio", type=fraction, help="for mix: the share of rows attacked (default: 1)")
    add("--multiplier", type=fraction, help="for additive (default: 1)")
    add("--beta", type=fraction, help="for trades and mart (default: 6)")
    add("--awp", type=fraction, nargs="?", const=0.005, help="perturb the weights too (0.005)")
    add("--batch-statistics", action="store_true", default=None, help="attack in training mode")
    add("--epochs", type=positive)
    add("--batch-size", type=positive, help="over all devices")
    add("--learning-rate", type=fraction, help="the peak of the cycle")
    add("--weight-decay", type=fraction)
    add("--augment", action=argparse.BooleanOptionalAction, help="crop and flip (colour images)")
    add("--precision", choices=("float32", "mixed_bfloat16", "mixed_float16"))
    add("--seed", type=whole, help="default: 0")
    add("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--resume", nargs="?", const="", metavar="RUN", help="go on with RUN, or with --out")
    add("--distribute", action="store_true", help="use every device, and every machine named")
    add("--limit", type=whole, help="test images for the final figure (1000)")


def _prepare(args: argparse.Namespace) -> Training:
    names = [field.name for field in dataclasses.fields(recipes.Recipe)]
    settings = {name: vars(args).get(name) for name in (*names, *_KNOBS)}
    devices = cluster.join() if args.distribute else cluster.Cluster()
    if args.resume is None:
        return Training.start(
            args.data or "sample", args.out, devices, args.input_range, args.limit, **settings
        )
    if not (args.resume or args.out):
        raise ValueError("--resume needs the run folder.")
    folder = Path(args.resume or args.out)
    if args.out and args.out.resolve() != folder.resolve():
        raise ValueError(f"A run resumes in its own folder, {folder}. Received: --out {args.out}")
    settings["input_range"] = args.input_range
    return Training.resume(folder, devices, args.data, args.limit, **settings)


def _command(name: str) -> str:
    script = Path(sys.argv[0])
    if script.name != "train.py":
        return f"keras-adv {name}"
    return f"python {shlex.quote(str(script.with_name(f'{name}.py')))}"


def run(args: argparse.Namespace) -> int:
    training = _prepare(args)
    memory.keep_scratch_memory()
    folder, speaks = shlex.quote(str(training.folder)), training.cluster.is_chief
    if speaks:
        sizes = "{:,} training, {:,} validation, {:,} test".format(*map(len, training.parts))
        print(f"Data: {training.run['data']} ({sizes})")
        print(f"Recipe: {training.recipe}")
        print(f"Run folder: {folder}", flush=True)
    try:
        model = training.fit(verbose=1 if sys.stdout.isatty() else 2)
        report = training.finish(model)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"go on with: {_command('train')} --resume {folder}") from None
    if speaks:
        print(f"\nKept epoch {training.run['best_epoch']}, the best on validation data.")
        if report is not None:
            tables.show([report])
        print(f"Next: {_command('evaluate')} {folder} --html report.html")
    return 0
