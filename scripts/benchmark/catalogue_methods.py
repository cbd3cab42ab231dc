"""Every method, with shortened settings, as a call that `catalogue.py` can time."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cases
import jax
import numpy as np
import optax
from flax import nnx

import advjax
from advjax import attacks, data, detectors, models, training
from advjax.attacks.learner import Learner
from advjax.cli.config import GROUPS, partial
from advjax.core.devices import lanes
from advjax.core.kernels import with_fast_kernels

KEY = jax.random.key(0)
QUIET = {"key": KEY, "progress": False}
# Trained here, since SDP takes only one hidden layer, and Bayesian uncertainty needs dropout.
MLP, DROPOUT = "mnist_mlp", "mnist_dropout"
_TRAINED = {MLP: functools.partial(models.MLP, hidden=[128]), DROPOUT: models.LeNet}
MODELS = cases.MODELS | dict.fromkeys(_TRAINED, cases.MODELS["mnist_lenet5_clean"])
FITTING_IMAGES = 100

_STEPS, _LONGER, _QUERIES = {"steps": 10}, {"steps": 20}, {"queries": 60}
_ROUNDS = {"steps": 10, "search_steps": 2, "initial_const": 1.0}
# Besides, any other detector that trains takes 10 steps.
SHORTENED = {
    "attack": {
        **dict.fromkeys(["ddn", "fmn", "sigma_zero"], _LONGER),
        **dict.fromkeys(["square", "boundary", "pointwise"], _QUERIES),
        **dict.fromkeys(["cw", "lbfgs"], _ROUNDS),
        "pgd_all_steps": {"steps": 20, "stop_early": False},
        "autoattack": {"steps": 10, "square_steps": 60},
        "jsma": {"steps": 10},
        "fab": {"steps": 5},
        "zoo": {"steps": 3, "search_steps": 1, "coordinates": 16},
        "one_pixel": {"steps": 3, "population": 16},
        "hopskipjump": {"queries": 100, "probes": 20},
        "substitute": {"rounds": 2, "epochs": 2},
        "patch": _STEPS,
        "adaptive": {"steps": 5},
    },
    "detector": {
        "mutation": {"mutants": 10},
        "bayesian_uncertainty": {"draws": 10},
        "defense_gan": {"steps": 2, "restarts": 2, "latent_steps": 5, "width": 16},
        "ganomaly": {"width": 16},
        "gat": {"steps": 2, "attack_steps": 2},
        "subnetwork": {"steps": 2, "attack_steps": 2},
        "lid": {"references": 40, "neighbours": 10},
        "nnif": {"points": 10},
        "activation_knn": {"neighbours": 10},
    },
    "defense": {"pixel_dp": {"eps": 0.1}},
    "certificate": {
        "smoothing": {"samples": 50, "guesses": 10, "sigma": 0.25},
        "pixel_dp": {"samples": 50},
        "sdp": {"steps": 20},
    },
}
_CHOICES = {"pgd_all_steps": "pgd", "transfer": "mifgsm"}  # What the command calls them.
LIBRARY_ONLY = ("transfer", "adaptive", "mmd", "unmask")
GROUP_OF = {
    "attack": "attack",
    "fit": "detector",
    "score": "detector",
    "forward": "defense",
    "defended": "defense",
    "training": "defense",
    "certificate": "certificate",
}


class Cell(NamedTuple):
    kind: str
    method: str
    model: str
    interface: str
    size: int


def choice_of(method):
    return _CHOICES.get(method, method)


def changes_of(group, method):
    trains = group == "detector" and "steps" in GROUPS[group].get(method, {})
    return (_STEPS if trains else {}) | SHORTENED[group].get(method, {})


def build(group, method, model):
    node = GROUPS[group][choice_of(method)] | changes_of(group, method)
    if "members" in node:
        node["members"] = [build(group, member, model) for member in node["members"]]
    if group == "certificate" or (group != "detector" and node.get("eps", 0) is None):
        node["eps"] = MODELS[model].radii[node["norm"]]
    return partial(node)()


def methods_of(kind):
    names = [name for name, node in GROUPS[GROUP_OF[kind]].items() if node]
    if GROUP_OF[kind] == "defense":
        built = {name: build("defense", name, MLP) for name in names}
        if kind == "training":
            return [name for name in names if isinstance(built[name], training.Regimen)]
        return [n for n in names if built[n].changes_images or built[n].access != "gradients"]
    return names + {"attack": [*_CHOICES, "adaptive"], "score": ["mmd"]}.get(kind, [])


@functools.lru_cache(1)
def load(name, assets):
    if name in cases.HUB:
        return models.pretrained(name), data.csv(assets / "data" / "imagenet_nips17")
    test = data.npz(assets / "data" / f"{name.split('_')[0]}_test.npz")
    if name in _TRAINED:
        module = _TRAINED[name]((28, 28, 1), 10, rngs=nnx.Rngs(0))
        return training.fit(module, *test, epochs=1, **QUIET), test
    return models.load_published(assets / "models" / f"{name}.safetensors"), test


def problem_of(name, assets, count):
    model, test = load(name, assets)
    return model, *(np.asarray(each)[np.arange(count) % len(each)] for each in test)


def floor(name, assets):
    """The model's least seconds for one image, over batch sizes, with every lane busy."""
    on_cpu = jax.default_backend() == "cpu"
    sizes = (32, 256) if not on_cpu else (1, 4) if name in cases.HUB else (2, 4, 16, 64)
    model, images, _ = problem_of(name, assets, max(sizes))
    images = np.float32(images) / 255

    def forward(model, x):
        return model(x)

    def gradient(model, x):
        return jax.grad(lambda x: jax.nn.logsumexp(model(x), 1).sum())(x)

    def seconds(function, size):
        fast, batches = with_fast_kernels(function), images.reshape(-1, size, *images.shape[1:])
        program = jax.jit(lambda model, batches: jax.lax.map(lambda x: fast(model, x), batches))
        inputs = [jax.device_put((model, batches), device) for device in lanes()]

        def everywhere():
            list(threads.map(lambda each: program(*each).block_until_ready(), inputs))

        program.lower(*inputs[0]).compile()
        with ThreadPoolExecutor(len(inputs)) as threads:
            return cases.measure(everywhere, False)[1]["warm"] / (len(images) * len(inputs))

    return {f.__name__: min(seconds(f, size) for size in sizes) for f in (forward, gradient)}


@functools.lru_cache(1)
def _examples(name, assets, count):
    attack = attacks.PGD(eps=MODELS[name].radii["linf"], steps=10)
    return advjax.run(attack, *problem_of(name, assets, max(1, count // 2)), **QUIET)


def _fitting(cell, assets, count):
    detector = build("detector", cell.method, cell.model)
    examples = _examples(cell.model, assets, count) if detector.supervised else None
    problem = problem_of(cell.model, assets, count)
    parts = {"parts": np.eye(10)[problem[2] % 10]} if cell.method == "unmask" else {}
    return lambda: detector.fit(*problem, adversarial=examples, **parts, **QUIET)


def prepare(cell, assets, count):
    """The call to time, and its forward passes for one image if those are known beforehand."""
    model, images, labels = problem = problem_of(cell.model, assets, count)

    def call(function, *arguments):
        return functools.partial(jax.jit(function) if pure else function, *arguments)

    def attacking(attack, model):
        if pure:
            return call(lambda a, *rest: a(*rest, key=KEY), attack, model, images, labels)
        return lambda: advjax.run(attack, model, images, labels, **QUIET)

    pure = cell.interface == "pure"
    if cell.method == "mmd":
        return call(lambda x: detectors.MMD().test(x, x[::-1] // 2, key=KEY), images), None
    if cell.method == "adaptive":
        spare = problem_of(cell.model, assets, FITTING_IMAGES)
        guard = detectors.guard(detectors.Softmax().fit(*spare, **QUIET).calibrate(spare[1]))
        settings = SHORTENED["attack"]["adaptive"] | {"eps": MODELS[cell.model].radii["linf"]}
        return attacking(detectors.AdaptiveAttack(**settings), guard), None
    method = build(GROUP_OF[cell.kind], cell.method, cell.model)
    if cell.method == "pixel_dp" and cell.kind == "certificate":
        model = build("defense", "pixel_dp", cell.model)(model)
    elif cell.kind in ("forward", "defended"):
        model = method(model)
    match cell.kind:
        case "attack" if isinstance(method, Learner):
            if pure:
                return attacking(method.fit(*problem, **QUIET), model), None
            return lambda: attacking(method.fit(*problem, **QUIET), model)(), None
        case "attack" if cell.method == "transfer":
            return attacking(attacks.Transfer(source=model, attack=method), model), None
        case "attack":
            return attacking(method, model), None
        case "fit":
            return _fitting(cell, assets, count), None
        case "score":
            fitted = _fitting(cell, assets, FITTING_IMAGES)()
            return call(lambda f, x: f.score(x, key=KEY), fitted, images), fitted.passes
        case "forward":
            return call(lambda m, x: advjax.predict(m, x, key=KEY), model, images), 1
        case "defended":
            attack = attacks.PGD(eps=MODELS[cell.model].radii["linf"], steps=3, stop_early=False)
            if method.access != "gradients":
                attack = attacks.Square(eps=attack.eps, **_QUERIES)
            return attacking(attack, model), None
        case "training":
            module = model.network.module(model.params)
            how = {"defense": method, "epochs": 1, "validation": 0, **QUIET}
            how |= {"mean": model.mean, "std": model.std, "optimizer": optax.adamw(1e-4)}
            return lambda: training.fit(module, images, labels, **how), None
    passes = getattr(method, "samples", 0) + getattr(method, "guesses", 0)
    return call(lambda c, *rest: c(*rest, **QUIET), method, model, images, labels), passes


def measure(cell, assets, count):
    """Cold and warm seconds, and the passes that the floor is for."""
    call, passes = prepare(cell, assets, count)
    jax.clear_caches()  # So that the first call is a cold one, and memory maps do not run out.
    found, figures = cases.measure(lambda: jax.block_until_ready(call()), must_repeat=True)
    if isinstance(found, advjax.Result) and cell.method not in ("transfer", "substitute", "patch"):
        passes = {"forward": found.forward_passes, "backward": found.backward_passes}
        return figures | {name: int(each.sum()) for name, each in passes.items()}
    return figures | ({"forward": int(passes) * count, "backward": 0} if passes else {})


def arguments_of(cell, assets, count, folder):
    """The command's arguments for a cell. It writes the files that they name."""
    group, images = GROUP_OF[cell.kind], count
    if group == "detector":
        images = 3 * max(count, FITTING_IMAGES)
    elif cell.method in ("patch", "substitute"):
        images = count + max(2, count // 2)
    model, *problem = problem_of(cell.model, assets, images)
    np.savez(folder / "data.npz", images=problem[0], labels=problem[1])
    models.save(model, folder / "model.safetensors")
    options = {"model": "saved", "model.path": folder / "model.safetensors"}
    if cell.kind == "training":  # The command trains only from scratch.
        options = {"model": "mlp", "model.hidden": "[128]"} if cell.model == MLP else {}
        options |= {"training.epochs": 1, "data.train_path": folder / "train.npz"}
        np.savez(folder / "train.npz", images=problem[0][::-1], labels=problem[1][::-1])
    options |= {"data": "npz", "data.path": folder / "data.npz", "images": count}
    options |= {"cache_dir": folder / "cache", "detector_images": FITTING_IMAGES}
    options |= {"compare": "none", "detector": "none", "verdict": "none", "curve_points": 1}
    options |= {"attack": "fgsm"} if group != "certificate" else {}
    options[group] = choice_of(cell.method)
    if group == "certificate":
        options |= {"task": "evaluate", "verdict": "standard"}
        if cell.method == "pixel_dp":
            options |= {"defense": "pixel_dp", "defense.eps": 0.1, "defense.layer": "input"}
    elif group == "detector":
        options |= {"protocol.adaptive_images": 0, "protocol.cross": False}
    options |= {f"{group}.{k}": v for k, v in changes_of(group, cell.method).items()}
    kind = "grey" if problem[0].shape[-1] == 1 else "colour"
    options |= {f"radii.{kind}.{norm}": eps for norm, eps in MODELS[cell.model].radii.items()}
    return [f"{name}={value}" for name, value in options.items()]
