"""PGD-10 beside the peers, in turn and in one run. Prints Markdown tables.

    python benchmarks/speed.py [--nsl PYTHON] [PART ...]

A part is a network, or one of tuned, interfaces, plain, memory and gpu. The default is all but gpu.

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
    "small_cnn": [(128, 1536), (16, 768)],
    "pool_cnn": [(128, 512)],
    "bn_net": [(128, 256)],
    "transformer": [(64, 128)],
    "resnet18": [(8, 16)],
}
LIGHT = ("mlp", "small_cnn", "transformer")  # where CleverHans also runs under XLA


class Entry(NamedTuple):
    name: str
    home: str = "tensorflow"  # a Keras backend, or "nsl"
    bfloat16: bool = False


OURS, OURS_BFLOAT16, OURS_JAX = Entry("ours"), Entry("ours", bfloat16=True), Entry("ours", "jax")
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


def attack_table(race_of, networks, with_nsl):
    heading(
        "Work",
        "Network, batch",
        "Ours, a second",
        "Fastest peer",
        "To CleverHans in `tf.function`",
        "To torchattacks",
        "To the fastest",
        "The same in bfloat16",
        "JAX to TensorFlow",
        "Compile, s: ours, JAX, peer",
    )
    medians, others = [], []
    for work in ("fit", "generate"):
        for network, (batch, examples) in ((n, size) for n in networks for size in SIZES[n]):
            peers = FAST_PEERS + [Entry("cleverhans_xla")] * (network in LIGHT)
            if batch == 128 and network == "small_cnn" and work == "fit":
                peers = peers + OTHER_PEERS + [Entry("nsl", "nsl")] * with_nsl
            reduced = [entry._replace(bfloat16=True) for entry in FAST_PEERS]
            race = race_of(
                [OURS, OURS_BFLOAT16, OURS_JAX, *peers, *reduced], work, network, batch, examples
            )
            ratios = [
                *(race.ratios(OURS, [peer]) for peer in FAST_PEERS),
                race.ratios(OURS, peers),
                race.ratios(OURS_BFLOAT16, peers + reduced),
                race.ratios(OURS_JAX, [OURS]),
            ]
            medians.append(list(map(statistics.median, ratios)))
            fastest = min(peers, key=lambda peer: statistics.median(race.ratios(OURS, [peer])))
            compiles = ", ".join(f"{race.compile[each]:.1f}" for each in (OURS, OURS_JAX, fastest))
            row(
                work,
                f"{network}, {batch}",
                f"{race.rate(OURS):,.0f}",
                fastest.name,
                *map(spread, ratios),
                compiles,
            )
            if OTHER_PEERS[0] in peers:
                others.append((network, {e.name: spread(race.ratios(OURS, [e])) for e in peers}))
    means = (f"**{statistics.geometric_mean(each):.2f}**" for each in zip(*medians))
    row("**Geometric mean**", "", "", "", *means, "")
    if others:
        heading("fit, float32", *others[0][1])
        for network, ratios in others:
            row(network, *ratios.values())


def gpu_table(race_of):
    heading(
        "Precision",
        "Ours on JAX, a second",
        "To torchattacks",
        "To it in a CUDA graph",
        "Compile, s",
    )
    for ours in (OURS_JAX, Entry("ours_mixed", "jax", bfloat16=True)):
        names = ("torchattacks", "torchattacks_cuda_graph")
        peers = [Entry(name, "torch", ours.bfloat16) for name in names]
        race = race_of([ours, *peers], "fit", "resnet18", 128, 6144)
        ratios = (spread(race.ratios(ours, [peer])) for peer in peers)
        precision = "bfloat16" if ours.bfloat16 else "float32"
        row(precision, f"{race.rate(ours):,.0f}", *ratios, f"{race.compile[ours]:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=[*SIZES, "tuned", "interfaces", "plain", "memory"]
    )
    parser.add_argument("--nsl", metavar="PYTHON", help="the Python of an environment with NSL")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    @functools.cache
    def worker(home):
        return Worker(home, args.nsl) if home == "nsl" else Worker(home)

    def race_of(entries, *job, rounds=args.rounds):
        return Race(worker, entries, rounds, *job)

    if networks := [name for name in args.parts if name in SIZES]:
        attack_table(race_of, networks, bool(args.nsl))
    if "gpu" in args.parts:
        gpu_table(race_of)
    if "tuned" in args.parts:
        heading("fit, tuned", "Ours, a second", "To the fastest peer")
        tuned, peers = Entry("ours_tuned"), [*FAST_PEERS, Entry("cleverhans_xla")]
        for network, size in ((n, size) for n in ("mlp", "small_cnn") for size in SIZES[n]):
            race = race_of([tuned, *peers], "fit", network, *size)
            row(
                f"{network}, {size[0]}",
                f"{race.rate(tuned):,.0f}",
                spread(race.ratios(tuned, peers)),
            )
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
