"""Measures advjax, in a process of its own: jobs in, as JSON, and figures out."""

import functools

import cases
import jax
import numpy as np
import optax

import advjax
from advjax import attacks, defenses

KEY = jax.random.key(0)


def time_attack(job, model, images, labels, targets):
    attack = getattr(attacks, cases.CASES[job["case"]].attack)(**cases.settings_of(job))
    settings, predict = (
        {"targets": targets, "progress": False},
        functools.partial(advjax.predict, model),
    )

    def attempt(seed):
        return advjax.run(attack, model, images, labels, key=jax.random.key(seed), **settings)

    def strength(result):
        passes = {"passes": np.mean(result.forward_passes + result.backward_passes)}
        return passes | cases.strength(job, images, result.images, predict, labels, targets)

    return cases.over_seeds(job, attempt, strength, must_repeat=True)


def time_mutation(job, model, images, labels):
    """Verdicts on half clean and half DeepFool images. It leaves the mutants for the peers."""
    count = len(images)
    held_out = (array[-100:] for array in advjax.data.npz(job["data"]))
    fitted = advjax.detectors.Mutation(mutants=cases.MUTANTS).fit(
        model, *held_out, key=KEY, progress=False
    )
    found = advjax.run(attacks.DeepFool(), model, images, labels, progress=False)
    mixed = np.where((np.arange(count) % 2 == 1)[:, None, None, None], found.images, images)
    verdicts, times = cases.measure(lambda: fitted.sequential_test(mixed), must_repeat=True)

    @jax.jit
    def negated_units(index):
        pairs = zip(
            *map(jax.tree.leaves_with_path, (model.params, fitted.mutant(index).params)),
            strict=True,
        )
        return {
            jax.tree_util.keystr(path[:-1], simple=True, separator="."): (
                (old != new).reshape(-1, old.shape[-1]).any(axis=0)
            )
            for (path, old), (_, new) in pairs
            if path[-1].key == "kernel"
        }

    rename = advjax.models.PUBLISHED[job["model"]].rename or {}
    masks = jax.tree.map(lambda *rows: np.stack(rows), *map(negated_units, range(cases.MUTANTS)))
    layers = {f"layer:{rename.get(name, name)}": mask for name, mask in masks.items()}
    np.savez(job["mutants"], images=mixed, clean_rate=fitted.clean_rate, **layers)
    return times | {"flags": verdicts.adversarial.tolist()}


def time_verdict(job, *problem):
    ball = {"norm": job["norm"], "eps": job["eps"]}
    how = {"key": jax.random.key(job["seed"]), "progress": False}
    if job["case"] == "verdict":
        found, seconds = cases.timed(lambda: advjax.evaluate(*problem, **ball, **how))
    else:
        found, seconds = cases.timed(
            lambda: advjax.run(attacks.AutoAttack(**ball), *problem, **how)
        )
    survivors = int(np.sum(advjax.predict(problem[0], found.images) == problem[2]))
    cost = int(found.forward_passes.sum() + 2 * found.backward_passes.sum())
    return {"survivors": survivors, "cost": cost, "seconds": seconds}


def time_training(job, model, images, labels):
    """The best of two epochs after the one that compiles, each with all of `fit`'s set-up."""
    kinds = {"fgsm": defenses.FGSMTraining, "pgd": defenses.PGDTraining, "trades": defenses.TRADES}
    settings = {"key": KEY, "epochs": 1, "batch_size": job["batch"], "optimizer": optax.adamw(1e-4)}
    settings |= {
        "defense": kinds[job["method"]](eps=job["eps"]),
        "validation": 0,
        "progress": False,
    }
    problem = model.network.module(model.params), images, labels

    def epoch():
        return advjax.training.fit(*problem, mean=model.mean, std=model.std, **settings)

    return {"seconds": min([cases.timed(epoch)[1] for _ in range(3)][1:])}


@functools.lru_cache(1)
def load(weights):
    return (advjax.models.pretrained if weights in cases.HUB else advjax.models.load_published)(
        weights
    )


def choose_photographs(job):
    """Those that the model gets right, since a row may have only one; repeated as needed."""
    images, labels = advjax.data.csv(job["photographs"]).take(slice(job["images"]))
    right = np.flatnonzero(advjax.predict(load(job["weights"]), images) == labels)
    rows = np.resize(right, job["images"])
    np.savez(job["data"], images=images[rows], labels=labels[rows])
    return {}


def answer(job):
    if job["case"] == "photographs":
        return choose_photographs(job)
    if job.get("library") == "advjax":
        jax.clear_caches()  # So that the first call is a cold one.
    model, problem = load(job["weights"]), cases.problem_of(job)
    if job["case"] == "tune":
        _, times = cases.measure(lambda: advjax.predict(model, problem[0]), must_repeat=True)
        return {"pass_seconds": times["warm"] / len(problem[0])}
    if job["case"] == "mutation":
        figures = time_mutation(job, model, *problem[:2])
    elif job["case"] == "training":
        figures = time_training(job, model, *problem[:2])
    elif job["case"] in ("verdict", "autoattack"):
        figures = time_verdict(job, model, *problem[:2])
    else:
        figures = time_attack(job, model, *problem)
    return figures | {"device": jax.devices()[0].device_kind, "version": f"JAX {jax.__version__}"}


if __name__ == "__main__":
    cases.serve(answer)
