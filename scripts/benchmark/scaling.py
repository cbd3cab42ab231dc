"""Peak memory and warm time against the number of images. See docs/benchmarks.md.

Each figure is from a process of its own, on noisy copies of the embedded digits in an .npy file.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from pathlib import Path

import cases
import jax
import numpy as np
import tables
from flax import nnx
from memory import peak_megabytes

import advjax
from advjax import attacks, data, detectors, models, training
from advjax.cli.main import main as command
from advjax.core import spool

KEY, EPS = jax.random.key(0), 0.05
QUIET = {"key": KEY, "progress": False}


def network():
    return models.MLP((28, 28, 1), 10, hidden=[64], rngs=nnx.Rngs(0))


def prepare(folder, counts):
    models.save(training.fit(network(), *data.digits("train"), **QUIET), folder / "model")
    digits, rng = data.digits("test"), np.random.default_rng(0)
    for count in counts:
        images, labels = digits.take(np.arange(count) % len(digits.labels))
        noisy = spool.map_chunks(lambda x: x ^ rng.integers(0, 8, x.shape, np.uint8), images)
        np.save(folder / f"images{count}.npy", noisy)
        np.save(folder / f"labels{count}.npy", labels)


def through_command(folder, count):
    sys.argv[1:] = ["task=evaluate", f"verdict.eps={EPS}", f"images={count}", "data=npy"]
    sys.argv += [f"data.path={folder}/images{count}.npy", f"hydra.run.dir={folder}/run"]
    sys.argv += [f"data.labels_path={folder}/labels{count}.npy", f"cache_dir={folder}/cache"]
    sys.argv += ["model=saved", f"model.path={folder}/model"]
    with contextlib.redirect_stdout(sys.stderr):
        command()


def measure(job):
    name, folder, count = job
    model = models.load(folder / "model")
    problem = data.npy(folder / f"images{count}.npy", folder / f"labels{count}.npy")
    if name == "Mutation.score":
        fitted = detectors.Mutation(mutants=50).fit(model, *problem.take(slice(200)), **QUIET)
    call = {
        "run": lambda: advjax.run(attacks.PGD(eps=EPS), model, *problem, **QUIET),
        "evaluate": lambda: advjax.evaluate(model, *problem, eps=EPS, **QUIET),
        "training.fit": lambda: training.fit(network(), *problem, epochs=1, **QUIET),
        "Mutation.score": lambda: fitted.score(problem.images),
        "advjax task=evaluate": lambda: through_command(folder, count),
    }[name]
    call()
    return f"{peak_megabytes():,.0f} MB, {cases.timed(call)[1]:.3g} s"


if __name__ == "__main__":
    names = ["run", "evaluate", "training.fit", "Mutation.score", "advjax task=evaluate"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", nargs="+", type=int, default=[1000, 10_000, 100_000])
    parser.add_argument("--calls", nargs="+", choices=names, default=names)
    options, rows = parser.parse_args(), []
    # A process for each, since a peak never falls.
    pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as scratch, pool:
        pool.apply(prepare, (Path(scratch), options.images))
        for name in options.calls:
            found = pool.imap(measure, [(name, Path(scratch), count) for count in options.images])
            titles = (f"{count:,} images" for count in options.images)
            rows.append({"Call": f"`{name}`", **dict(zip(titles, found, strict=True))})
            print(rows[-1], file=sys.stderr)
    print(tables.table(rows))
