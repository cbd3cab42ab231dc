"""Times every method against the model's own passes, with no peers. See docs/benchmarks.md.

A cell is one method on one model, through one interface, on one number of images. Cells that are in
the record are not measured again.
"""

import argparse
import itertools
import json
import multiprocessing
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import cases
import catalogue_methods as methods
import catalogue_tables
from catalogue_methods import DROPOUT, GROUP_OF, MLP, Cell

from advjax import InputError

INTERFACES, SIZES = ("run", "pure", "command"), (1, 100, 5000)
RESNET, LENET, CNN = "cifar10_resnet20", "mnist_lenet5_clean", "mnist_cnn_a_adv"
_COMMAND = sys.executable, "-c", "from advjax.cli.main import main; main()"


def cells(kinds, names, models, interfaces=("run",), sizes=(100,)):
    for model, kind in itertools.product(models, kinds):
        for rest in itertools.product(methods.methods_of(kind), [model], interfaces, sizes):
            if (not names or rest[0] in names) and _exists(cell := Cell(kind, *rest)):
                yield cell


def _exists(cell):
    if cell.interface == "command":  # One command both fits and scores, or predicts and attacks.
        return cell.kind not in ("fit", "forward") and cell.method not in methods.LIBRARY_ONLY
    return cell.interface == "run" or cell.kind not in ("fit", "training")


def quick():
    """Every method, interface, model and size at least once, the most informative first."""
    yield from cells(["attack"], None, [RESNET])
    yield from cells(["attack"], ["pgd", "pgd_all_steps", "ddn"], [RESNET], ["pure"])
    yield from cells(["attack"], ["pgd"], [RESNET], ["run", "command"], [1, 100])
    yield from cells(["attack"], ["fgsm"], [RESNET], sizes=[5000])
    yield from cells(["attack"], ["pgd_all_steps"], [*cases.MODELS])
    yield from cells(["forward"], None, [RESNET])
    yield from cells(["defended"], None, [LENET])
    yield from cells(["certificate"], ["ibp", "crown", "smoothing", "pixel_dp"], [CNN])
    yield from cells(["certificate", "training"], ["sdp", "sdp_training"], [MLP])
    uncertain = ["bayesian_uncertainty", "kd_bu"]
    for name in methods.methods_of("score"):  # Scoring needs the fit that was just compiled.
        if name not in uncertain:
            yield from cells(["fit", "score"], [name], [RESNET])
    yield from cells(["fit", "score"], uncertain, [DROPOUT])
    trained = [name for name in methods.methods_of("training") if name != "sdp_training"]
    yield from cells(["training"], trained, [CNN], sizes=[5000])
    some = ["pgd", "deepfool", "square", "kernel_density", "bit_depth", "ibp"]
    yield from cells(["attack", "score", "forward", "certificate"], some, [CNN], sizes=[100, 5000])
    yield from cells(["score", "forward", "certificate"], some, [CNN], ["pure"])
    yield from cells(["score", "defended", "certificate"], some, [CNN], ["command"])
    yield from cells(["training"], ["fgsm_training"], [CNN], ["command"])
    some = ["deepfool", "median"]
    yield from cells(
        ["attack", "forward"], some, [name for name in cases.HUB if "resnet" not in name]
    )


class Worker:
    """Calls functions in a process that is replaced if it takes too long or dies."""

    pool = None

    def __call__(self, seconds, *call):
        self.pool = self.pool or multiprocessing.get_context("spawn").Pool(1)
        try:
            return self.pool.apply_async(_caught, call).get(seconds)
        except multiprocessing.TimeoutError:
            self.pool.terminate()
            self.pool = None
            return {"reason": f"Stopped after {seconds:g} s."}


def _caught(function, *arguments):
    try:
        return function(*arguments)
    except InputError as error:
        return {"reason": str(error)}
    except Exception as error:  # A failure is a finding, and the page shows it.
        traceback.print_exc()
        return {"reason": f"FAILED. {type(error).__name__}: {error}"}


def time_command(worker, cell, assets, count, seconds):
    """With an empty cache, and then again; `recompiled` counts what the second run adds to it."""
    figures, entries = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        arguments = worker(seconds, methods.arguments_of, cell, assets, count, Path(scratch))
        if "reason" in arguments:
            return arguments
        how = {"cwd": scratch, "capture_output": True, "text": True, "timeout": seconds}
        for name in ("cold", "warm"):
            try:
                done, figures[name] = cases.timed(
                    lambda: subprocess.run([*_COMMAND, *arguments], check=False, **how)
                )
            except subprocess.TimeoutExpired:
                return {"reason": f"Stopped after {seconds:g} s."}
            if done.returncode:
                print(done.stderr, file=sys.stderr)
                last = done.stderr.strip().rpartition("\n")[2]
                return {"reason": last if last.startswith("advjax:") else f"FAILED. {last}"}
            entries.append(len(list(Path(scratch, "cache", "compiled").glob("*"))))
    return figures | {"recompiled": entries[1] - entries[0]}


def affordable(cell, record, seconds):
    """The images that fit in the budget, judged by the most similar cell that has been timed."""
    known = [
        row
        for row in record["cells"]
        if (row["kind"], row["method"]) == cell[:2] and "warm" in row and "recompiled" not in row
    ]
    if not known:
        return cell.size
    row = max(known, key=lambda r: (r["model"] == cell.model, r["interface"] == "run", r["images"]))
    ours, theirs = (record["floors"][name]["forward"] for name in (cell.model, row["model"]))
    count = int(seconds * row["images"] / (row["warm"] * ours / theirs))
    least = methods.FITTING_IMAGES // 2 if cell.kind == "fit" else 2
    return min(cell.size, max(least, count - count % 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--assets", required=True, type=Path, help="holds models/ and data/")
    parser.add_argument("--quick", action="store_true", help="a sample, which the flags narrow")
    lists = {"kinds": GROUP_OF, "models": methods.MODELS, "interfaces": INTERFACES}
    for name, choices in lists.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--methods", nargs="+", help="as the command names them")
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--seconds", type=float, default=5, help="the budget for one warm call")
    parser.add_argument("--patience", type=float, default=90, help="seconds until a cell is ended")
    parser.add_argument("--again", action="store_true", help="replaces the chosen cells")
    parser.add_argument("--record", type=Path, default="catalogue.json", help="gathers the cells")
    parser.add_argument("--page", type=Path, default="catalogue.md", help="gets their tables")
    options = parser.parse_args()

    chosen = options.kinds, options.methods, options.models, options.interfaces
    wanted = list(cells(*chosen, sorted(options.sizes)))
    if options.quick:
        wanted = list(filter(set(wanted).__contains__, dict.fromkeys(quick())))
    record, worker, assets = {"floors": {}, "cells": []}, Worker(), options.assets.resolve()
    if options.record.exists():
        record = json.loads(options.record.read_text())
    for number, cell in enumerate(wanted, 1):
        others = [row for row in record["cells"] if Cell(*map(row.get, Cell._fields)) != cell]
        if len(others) < len(record["cells"]) and not options.again:
            continue
        if cell.model not in record["floors"]:
            if "reason" in (floor := worker(600, methods.floor, cell.model, assets)):
                sys.exit(f"{cell.model}: {floor['reason']}")
            record["floors"][cell.model] = floor
        count = affordable(cell, record, options.seconds)
        if cell.interface == "command":
            figures = time_command(worker, cell, assets, count, options.patience)
        else:
            figures = worker(options.patience, methods.measure, cell, assets, count)
        print(f"{number}/{len(wanted)}", *cell, count, json.dumps(figures), file=sys.stderr)
        record["cells"] = [*others, cell._asdict() | {"images": count} | figures]
        options.record.write_text(json.dumps(record))
        options.page.write_text(catalogue_tables.page(record))
    options.page.write_text(catalogue_tables.page(record))


if __name__ == "__main__":
    main()
