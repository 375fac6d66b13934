"""Train an image classifier adversarially, and write a run folder."""

import argparse
import dataclasses
import shlex
import sys
from pathlib import Path

from keras_adv.cli import memory, tables
from keras_adv.runs import cluster, recipes
from keras_adv.runs.trainer import Training

_KNOBS = ("ratio", "multiplier", "beta")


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
