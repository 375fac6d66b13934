"""PGD-10 beside the peers, in turn and in one run. Prints Markdown tables.

    python benchmarks/speed.py [--nsl PYTHON] [PART ...]

A part is a network, or one of peers, interfaces, plain, memory and gpu. The default is all but gpu.

Each contender runs once to compile, and then once in each of several rounds. A ratio is the
median over rounds of our rate to that of the fastest peer, with the least and the greatest.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# Batch sizes, and the examples that make a timing of about a second.
SIZES = {
    "mlp": [(128, 4096), (16, 1536)],
    "table_mlp": [(128, 32768)],
    "small_cnn": [(128, 1536), (16, 768)],
    "pool_cnn": [(128, 512)],
    "colour_cnn": [(128, 512)],
    "bn_net": [(128, 256)],
    "separable": [(128, 512)],
    "conv1d": [(128, 1024)],
    "lstm": [(128, 1024)],
    "transformer": [(64, 128)],
    "resnet18": [(8, 16)],
    "branches": [(128, 1024)],
    "dilated": [(128, 1024)],
    "two_way_gru": [(128, 1024)],
    "residual_mlp": [(128, 4096)],
}
# Where CleverHans also runs under XLA, and where torchattacks has a native copy of the network.
LIGHT = ("mlp", "table_mlp", "small_cnn", "lstm", "transformer", "two_way_gru", "residual_mlp")
TWINS = ("mlp", "small_cnn", "pool_cnn", "colour_cnn", "bn_net", "transformer", "resnet18")


class Entry(NamedTuple):
    name: str
    home: str = "tensorflow"  # a Keras backend, or "nsl"
    bfloat16: bool = False


OURS, OURS_JAX, OURS_TORCH = Entry("ours"), Entry("ours", "jax"), Entry("ours", "torch")
FAST_PEERS = [Entry("cleverhans_graph"), Entry("torchattacks", "torch")]
OTHER_PEERS = [Entry("cleverhans_eager"), Entry("foolbox"), Entry("art")]


class Worker:
    def __init__(self, home, python=sys.executable):
        variables = {
            "KERAS_BACKEND": home.replace("nsl", "tensorflow"),
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("contenders.py")],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, *job):
        print(json.dumps(job), file=self.process.stdin, flush=True)

    def run(self, entry, *job):
        """Seconds, and the process's peak memory in MiB."""
        self.send(entry.name, entry.bfloat16, *job)
        return json.loads(self.process.stdout.readline())


class Race:
    def __init__(self, worker, entries, rounds, work, network, batch, examples):
        def once(entry):
            # The slow peers get less to do.
            time.sleep(0.05)  # the last contender's threads spin on for a moment
            count = max(examples // 4 // batch, 1) * batch if entry in OTHER_PEERS else examples
            return count / worker(entry.home).run(entry, work, network, batch, count, 10)[0]

        first = {entry: once(entry) for entry in entries}
        self.rates = {entry: [] for entry in entries}
        for _ in range(rounds):
            for entry in entries:
                self.rates[entry].append(once(entry))
        self.compile = {e: max(examples / first[e] - examples / self.rate(e), 0) for e in entries}
        for home in {entry.home for entry in entries}:
            worker(home).send()
        print(work, network, batch, {e: round(self.rate(e), 1) for e in entries}, file=sys.stderr)

    def rate(self, entry):
        return statistics.median(self.rates[entry])

    def ratios(self, entry, others):
        """Round by round, to whichever of the others leaves the lowest median."""
        mine = self.rates[entry]
        each = (sorted(a / b for a, b in zip(mine, self.rates[other])) for other in others)
        return min(each, key=statistics.median)


def spread(ratios):
    return f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def attack_table(race_of, networks, works):
    heading(
        "Work",
        "Network, batch",
        "Examples a second",
        "To CleverHans in `tf.function`",
        "To the fastest peer",
        "Which is",
        "On JAX",
        "On torch",
    )
    medians = []
    for work in works:
        for network, (batch, examples) in ((n, size) for n in networks for size in SIZES[n]):
            peers = FAST_PEERS[: 1 + (network in TWINS)]
            peers += [Entry("cleverhans_xla")] * (network in LIGHT)
            race = race_of([OURS, OURS_JAX, OURS_TORCH, *peers], work, network, batch, examples)
            ratios = [race.ratios(OURS, peers[:1]), race.ratios(OURS, peers)]
            backends = [statistics.median(race.ratios(e, [OURS])) for e in (OURS_JAX, OURS_TORCH)]
            medians.append([*map(statistics.median, ratios), *backends])
            fastest = min(peers, key=lambda peer: statistics.median(race.ratios(OURS, [peer])))
            cells = (*map(spread, ratios), fastest.name, *(f"{each:.2f}" for each in backends))
            row(work, f"{network}, {batch}", f"{race.rate(OURS):,.0f}", *cells)
    means = [f"**{statistics.geometric_mean(each):.2f}**" for each in zip(*medians)]
    row("**Geometric mean**", "", "", *means[:2], "", *means[2:])


def gpu_table(race_of):
    heading(
        "Attack",
        "Precision",
        "Ours on JAX, a second",
        "To torchattacks",
        "To it in a CUDA graph",
        "Compile, s",
    )
    for bfloat16 in (False, True):
        names = {"PGD-10": "ours_mixed" if bfloat16 else "ours", "WarmPGD": "ours_warm"}
        ours = {attack: Entry(name, "jax", bfloat16) for attack, name in names.items()}
        peers = [Entry(n, "torch", bfloat16) for n in ("torchattacks", "torchattacks_cuda_graph")]
        race = race_of([*ours.values(), *peers], "fit", "resnet18", 128, 6144)
        for attack, entry in ours.items():
            ratios = (spread(race.ratios(entry, [peer])) for peer in peers)
            cells = (f"{race.rate(entry):,.0f}", *ratios, f"{race.compile[entry]:.0f}")
            row(attack, "bfloat16" if bfloat16 else "float32", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=[*SIZES, "peers", "interfaces", "plain", "memory"]
    )
    parser.add_argument("--nsl", metavar="PYTHON", help="the Python of an environment with NSL")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", choices=("fit", "generate"), help="default: both")
    args = parser.parse_args()

    @functools.cache
    def worker(home):
        return Worker(home, args.nsl) if home == "nsl" else Worker(home)

    def race_of(entries, *job, rounds=args.rounds):
        return Race(worker, entries, rounds, *job)

    if networks := [name for name in args.parts if name in SIZES]:
        attack_table(race_of, networks, [args.work] if args.work else ["fit", "generate"])
    if "gpu" in args.parts:
        gpu_table(race_of)
    if "peers" in args.parts:
        peers = OTHER_PEERS + [Entry("nsl", "nsl")] * bool(args.nsl)
        race = race_of([OURS, *peers], "fit", "small_cnn", 128, 1536)
        heading(*(peer.name for peer in peers))
        row(*(spread(race.ratios(OURS, [peer])) for peer in peers))
    if "interfaces" in args.parts:
        heading("small_cnn, 128", "Ours, a second", "To the fastest peer")
        for work in ("evaluate", "ka.evaluate", "callback"):
            race = race_of([OURS, *FAST_PEERS], work, "small_cnn", 128, 1536)
            row(work, f"{race.rate(OURS):,.0f}", spread(race.ratios(OURS, FAST_PEERS)))
    if "plain" in args.parts:
        heading("Batch 128", "`Mix(0.0)` to plain Keras")
        for network, examples in (("mlp", 32768), ("small_cnn", 12288)):
            entries = [Entry("mix_0"), Entry("plain_keras")]
            race = race_of(entries, "fit", network, 128, examples, rounds=2 * args.rounds + 1)
            row(network, spread(race.ratios(entries[0], entries[1:])))
    if "memory" in args.parts:
        heading("fit, bn_net, 512", "Steps", "Peak of a new process, MiB")
        for entry, steps in [
            (Entry("plain_keras"), 0),
            (OURS, 2),
            (OURS, 10),
            (OURS, 40),
            *((e, 10) for e in FAST_PEERS),
        ]:
            fresh = Worker(entry.home)
            row(entry.name, steps, f"{fresh.run(entry, 'fit', 'bn_net', 512, 512, steps)[1]:,.0f}")
            fresh.process.communicate()


if __name__ == "__main__":
    main()
