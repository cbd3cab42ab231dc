"""Each peer's attacks, from advjax's settings. All return a function of images and labels."""

import functools
import math
import types

import adv_lib.attacks
import art.attacks.evasion
import foolbox
import numpy as np
import torch
import torchattacks
from art.estimators.classification import PyTorchClassifier
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.square import SquareAttack

_ORDERS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}


def _stride(attack, s):
    return {"MIFGSM": 1.0}.get(attack, 2.5) * s.eps / s.steps


def _torchattacks(attack, model, s, images):
    norm = s.norm.capitalize()
    make = functools.partial(
        getattr(torchattacks, {"CarliniWagner": "CW"}.get(attack, attack)), model
    )
    match attack:
        case "FGSM":
            return make(s.eps)
        case "BIM" | "PGD" | "MIFGSM":
            return make(s.eps, _stride(attack, s), s.steps)
        case "APGD" if hasattr(s, "target_classes"):
            return torchattacks.APGDT(model, norm, s.eps, s.steps)
        case "APGD":
            return make(norm, s.eps, s.steps, loss=s.loss)
        case "CarliniWagner":
            return make(c=s.initial_const, steps=s.steps, lr=s.learning_rate)
        case "DeepFool":
            return make(s.steps)
        case "FAB":
            return make(norm, 1e9, s.steps)
        case "JSMA":
            jsma = make(gamma=s.gamma)
            jsma.set_mode_targeted_by_label(quiet=True)
            return jsma
        case "OnePixel":  # Its population is popsize, to a multiple of a candidate's length.
            return make(s.pixels, s.steps, s.population)
        case "Square":
            return make(norm, s.eps, s.steps)


def _foolbox(attack, model, s, images):
    catalogue, norm = foolbox.attacks, s.norm.capitalize()
    match attack:
        case "FGSM":
            method = catalogue.FGSM()
        case "BIM" | "PGD" | "MIFGSM":
            name = {"BIM": "BasicIterativeAttack", "MIFGSM": "MomentumIterativeFastGradientMethod"}
            make = getattr(catalogue, f"Linf{name.get(attack, attack)}")
            method = make(abs_stepsize=_stride(attack, s), steps=s.steps)
        case "CarliniWagner":
            method = catalogue.L2CarliniWagnerAttack(
                s.search_steps, s.steps, s.learning_rate, initial_const=s.initial_const
            )
        case "DeepFool":
            method = getattr(catalogue, f"{norm}DeepFoolAttack")(steps=s.steps)
        case "DDN":
            method = catalogue.DDNAttack(steps=s.steps)
        case "FMN":
            make = getattr(catalogue, f"{norm.replace('inf', 'Inf')}FMNAttack")
            method = make(steps=s.steps, max_stepsize=s.step_size)
        case "Boundary":
            method = catalogue.BoundaryAttack(steps=s.steps)
        case "HopSkipJump":
            method = catalogue.HopSkipJumpAttack(steps=s.steps, constraint=s.norm)
        case "Pointwise":
            method = catalogue.PointwiseAttack(l2_binary_search=False)
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
    return lambda x, y: method(wrapped, x, y, epsilons=getattr(s, "eps", None))[1]


def _adv_lib(attack, model, s, images):
    catalogue, norm = adv_lib.attacks, _ORDERS[s.norm]

    def bound(function, **settings):
        return functools.partial(function, model, **settings)

    match attack:
        case "PGD":
            return bound(
                catalogue.pgd_linf, ε=s.eps, steps=s.steps, relative_step_size=2.5 / s.steps
            )
        case "APGD":
            function = catalogue.apgd_targeted if hasattr(s, "target_classes") else catalogue.apgd
            return bound(function, eps=s.eps, norm=norm, n_iter=s.steps, loss_function=s.loss)
        case "CarliniWagner":
            shared = {"learning_rate": s.learning_rate, "initial_const": s.initial_const}
            shared["max_iterations"] = s.steps
            if s.norm == "linf":
                return bound(catalogue.carlini_wagner_linf, **shared)
            return bound(catalogue.carlini_wagner_l2, binary_search_steps=s.search_steps, **shared)
        case "DeepFool":
            return bound(catalogue.df, steps=s.steps, norm=norm)
        case "DDN":
            return bound(catalogue.ddn, steps=s.steps, levels=None)
        case "FMN":
            return bound(catalogue.fmn, norm=norm, steps=s.steps, α_init=s.step_size)
        case "SigmaZero":
            return bound(catalogue.sigma_zero, num_steps=s.steps)
        case "FAB":
            return bound(catalogue.fab, norm=norm, n_iter=s.steps)


def _art(attack, model, s, images):
    catalogue, norm, shape = art.attacks.evasion, _ORDERS[s.norm], tuple(images.shape[1:])
    network = torch.nn.Sequential(model, torch.nn.Softmax(1)) if attack == "ZOO" else model
    device = "cpu" if images.device.type == "cpu" else "gpu"
    loss, classes = torch.nn.CrossEntropyLoss(), model.classes
    victim = PyTorchClassifier(
        network, loss, shape, classes, clip_values=(0, 1), device_type=device
    )

    def make(name, **settings):
        return getattr(catalogue, name)(victim, verbose=False, **settings)

    whole = {"batch_size": len(images)}
    match attack:
        case "FGSM":
            method = catalogue.FastGradientMethod(victim, eps=s.eps, **whole)
        case "BIM" | "PGD" | "MIFGSM":
            name = {"BIM": "BasicIterativeMethod", "MIFGSM": "MomentumIterativeMethod"}
            whole |= {"num_random_init": 1} if attack == "PGD" else {}
            whole |= {"eps": s.eps, "eps_step": _stride(attack, s), "max_iter": s.steps}
            method = make(name.get(attack, "ProjectedGradientDescent"), **whole)
        case "APGD":
            loss = {"ce": "cross_entropy", "dlr": "difference_logits_ratio"}[s.loss]
            whole |= {"norm": norm, "eps": s.eps, "eps_step": 2 * s.eps, "max_iter": s.steps}
            method = make("AutoProjectedGradientDescent", nb_random_init=1, loss_type=loss, **whole)
        case "CarliniWagner":
            whole |= {"learning_rate": s.learning_rate, "initial_const": s.initial_const}
            name = "CarliniL0Method" if s.norm == "l0" else "CarliniLInfMethod"
            whole |= {"binary_search_steps": 2} if s.norm == "l0" else {}  # Its 10 take minutes.
            method = make(name, max_iter=s.steps, **whole)
        case "DeepFool":
            method = make("DeepFool", max_iter=s.steps, epsilon=0.02, **whole)
        case "JSMA":
            method = make("SaliencyMapMethod", theta=1.0, gamma=s.gamma, **whole)
        case "ZOO":
            plain = {"use_resize": False, "use_importance": False, "max_iter": s.steps}
            plain |= {"learning_rate": s.learning_rate, "initial_const": s.initial_const}
            method = make("ZooAttack", binary_search_steps=s.search_steps, **plain)
        case "Square":
            method = make("SquareAttack", norm=norm, eps=s.eps, max_iter=s.steps, **whole)
        case "Boundary":  # Each of its iterations makes 40 queries or more.
            method = make("BoundaryAttack", targeted=False, max_iter=s.steps // 40)
        case "HopSkipJump":
            method = make("HopSkipJump", norm=norm, max_iter=s.steps)

    def call(x, y):
        goals = np.eye(classes, dtype=np.float32)[y.cpu().numpy()]
        found = method.generate(x.cpu().numpy(), goals)
        return torch.tensor(found, dtype=torch.float32, device=x.device)

    return call


def _autoattack(attack, model, s, images):
    """The authors' code, for the L1 forms that the other peers lack or have only weakly."""
    shared = {"norm": s.norm.capitalize(), "eps": s.eps, "device": images.device}
    if attack == "Square":
        return SquareAttack(model, n_queries=s.steps, **shared).perturb
    return APGDAttack(model, n_iter=s.steps, loss=s.loss, use_largereps=True, **shared).perturb


_LIBRARIES = {
    "torchattacks": _torchattacks,
    "foolbox": _foolbox,
    "adv-lib": _adv_lib,
    "art": _art,
    "autoattack": _autoattack,
}


def build(library, attack, model, settings, batch):
    return _LIBRARIES[library](attack, model, types.SimpleNamespace(**settings), batch)
