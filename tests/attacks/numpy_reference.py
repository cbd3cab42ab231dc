"""APGD and FAB in float64 NumPy, on a network with one hidden layer.

Each function takes the iterates of one run and computes every successor from its predecessors, so
rounding errors do not accumulate.
"""

import math

import numpy as np
from scipy import optimize, special

from tests.problems import ORDERS

DUAL_ORDERS = {"linf": 1, "l2": 2, "l1": np.inf}


def compute_logits_and_jacobian(params, point):
    hidden = np.tanh((point - 0.5) @ params["w1"])
    jacobian = (params["w1"] * (1 - hidden**2)) @ params["w2"]
    return hidden @ params["w2"] + params["b"] + (point - 0.5) @ params["w3"], jacobian.T


def compute_loss_and_gradient(params, point, loss_name, label, target):
    logits, jacobian = compute_logits_and_jacobian(params, point)
    one_hot, ranking = np.eye(len(logits)), np.argsort(-logits)
    if loss_name == "ce":
        slopes = special.softmax(logits) - one_hot[label]
        return -special.log_softmax(logits)[label], slopes @ jacobian
    rival = ranking[ranking != label][0] if target is None else target
    lower_classes = ranking[2:3] if target is None else ranking[2:4]
    numerator = one_hot[rival] - one_hot[label]
    denominator = one_hot[ranking[0]] - one_hot[lower_classes].mean(axis=0)
    loss = (numerator @ logits) / (denominator @ logits)
    return loss, (numerator - loss * denominator) / (denominator @ logits) @ jacobian


def project_point(point, image, norm, eps):
    delta = point - image
    if norm == "linf":
        return np.clip(image + np.clip(delta, -eps, eps), 0, 1)
    if norm == "l2":
        return np.clip(image + delta * min(1, eps / np.linalg.norm(delta)), 0, 1)

    def shrink_point(threshold):
        return np.clip(image + np.sign(delta) * np.maximum(abs(delta) - threshold, 0), 0, 1)

    def compute_excess(threshold):
        return abs(shrink_point(threshold) - image).sum() - eps

    return shrink_point(optimize.brentq(compute_excess, 0, 99) if compute_excess(0) > 0 else 0)


def predict_dense_apgd(points, image, evaluate_point, norm, eps):
    """The successors of `points[:-1]` in Linf or L2, and the steps that halve the step size."""
    steps, (losses, gradients) = len(points) - 1, zip(*map(evaluate_point, points), strict=True)
    increases = np.diff([0, *losses[1:]]) > 0  # The authors' code starts from 0, not losses[0].
    interval = checkpoint = max(int(0.22 * steps), 1)
    step_size, previous, stalled_loss = 2 * eps, points[0], -np.inf
    successors, halvings = [], []
    for step in range(steps):
        index, best = step, np.argmax(losses[: step + 1])
        if step == checkpoint:
            if increases[step - interval : step].mean() <= 0.75 or losses[best] <= stalled_loss:
                index, step_size, stalled_loss = best, step_size / 2, -np.inf
                halvings.append(step)
            else:
                stalled_loss = losses[best]
            interval = max(interval - max(int(0.03 * steps), 1), int(0.06 * steps), 1)
            checkpoint += interval
        point, gradient = points[index], gradients[index]
        direction = np.sign(gradient) if norm == "linf" else gradient / np.linalg.norm(gradient)
        moved = project_point(point + step_size * direction, image, norm, eps)
        if step:
            moved = point + 0.75 * (moved - point) + 0.25 * (point - previous)
        successors.append(project_point(moved, image, norm, eps))
        previous = point
    return successors, halvings


def predict_sparse_apgd(points, image, evaluate_point, eps, warm_start):
    """The successors of `points[:-1]` at one L1 radius, and the point of highest loss."""
    steps, (losses, gradients) = len(points) - 1, zip(*map(evaluate_point, points), strict=True)
    counts = np.count_nonzero(points - image, axis=1).astype(np.float32)
    count = counts[0] if warm_start else image.size
    share = count / image.size / 1.5 if warm_start else np.float32(0.2)
    step_size, successors = eps, []
    for step in range(steps):
        index, best = step, np.argmax(losses[: step + 1])
        if step and step % max(int(0.04 * steps), 1) == 0:
            sparser = counts[best] / count < 0.95
            index, step_size = (best, eps) if sparser else (step, max(step_size / 1.5, eps / 10))
            count, share = counts[best], counts[best] / image.size / 1.5
        magnitudes = abs(gradients[index])
        threshold = np.sort(magnitudes)[int((1 - share) * image.size)]
        signs = np.sign(gradients[index]) * (magnitudes >= threshold)
        moved = points[index] + step_size * signs / abs(signs).sum()
        successors.append(project_point(moved, image, "l1", eps))
    return successors, points[np.argmax(losses)]


def predict_multi_eps_apgd(points, image, evaluate_point, eps, steps):
    """The successors of `points[:-1]` over the L1 radii 3 eps, 2 eps and eps."""
    length, predicted, best = math.ceil(0.3 * steps) + 1, [], points[0]
    for multiple, phase in zip((3, 2, 1), np.split(points, [length, 2 * length]), strict=True):
        predicted.append(project_point(best, image, "l1", multiple * eps))
        successors, best = predict_sparse_apgd(phase, image, evaluate_point, multiple * eps, True)
        predicted += successors
    return predicted[1:]


def compute_move_to_plane(point, normal, gap, norm):
    """The shortest move inside [0, 1] with `normal @ move == gap`, or the nearest to that."""
    signs, slopes = np.sign(normal * gap), abs(normal)
    limits = np.where(signs > 0, 1 - point, point)
    if slopes @ limits <= abs(gap):
        return signs * limits
    if norm == "l1":
        gain_before = (slopes[:, None] < slopes) @ (slopes * limits)
        return signs * np.clip((abs(gap) - gain_before) / slopes, 0, limits)
    rates = slopes if norm == "l2" else 1
    scale = optimize.brentq(lambda s: slopes @ np.minimum(s * rates, limits) - abs(gap), 0, 1e9)
    return signs * np.minimum(scale * rates, limits)


def predict_fab_step(params, point, image, norm, label, rivals):
    """The point whose class FAB tests, and the next iterate."""
    logits, jacobian = compute_logits_and_jacobian(params, point)
    gaps, normals = logits[label] - logits[rivals], jacobian[rivals] - jacobian[label]
    nearest = np.argmin(abs(gaps) / np.linalg.norm(normals, DUAL_ORDERS[norm], axis=1))
    gap, normal = gaps[nearest], normals[nearest]
    from_point = compute_move_to_plane(point, normal, gap, norm)
    from_image = compute_move_to_plane(image, normal, gap + normal @ (point - image), norm)
    lengths = np.linalg.norm([from_point, from_image], ORDERS[norm], axis=1)
    alpha = min(lengths[0] / lengths.sum(), 0.1)
    moved = (1 - alpha) * (point + 1.05 * from_point) + alpha * (image + 1.05 * from_image)
    moved = np.clip(moved, 0, 1)
    misclassified = compute_logits_and_jacobian(params, moved)[0].argmax() != label
    return moved, image + 0.9 * (moved - image) if misclassified else moved
