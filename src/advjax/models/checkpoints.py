"""Your own Flax module, filled from an Orbax checkpoint or a safetensors file."""

import collections
import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx, traverse_util

from advjax.core.classifier import Classifier
from advjax.core.defense import peeled
from advjax.core.errors import InputError
from advjax.core.networks import LinenNetwork
from advjax.models.files import load
from advjax.models.header import MAX_DEPTH
from advjax.models.layers import for_inference
from advjax.models.orbax import read_orbax
from advjax.models.weights import cast_array, check_shapes, has_shards, read_safetensors

Place = tuple[str, ...]
Arrays = dict[Place, Any]


def load_checkpoint(
    module: Any,
    path: str | os.PathLike[str],
    *,
    within: str | None = None,
    mean: Any = None,
    std: Any = None,
    outputs: str = "logits",
    random: bool = False,
    **options: Any,
) -> Classifier:
    """A classifier with `module`'s structure and the checkpoint's weights, all of which must fit.

    An NNX module may be abstract, and is copied into inference mode; with `random`, its dropout
    stays as it is. A linen module has no shapes until it sees images, so it is checked then.

    Args:
        path: an Orbax checkpoint, a manager's step or root (its latest step), or safetensors.
        within: the dotted path of the model, where the checkpoint holds several.
        options: go to every call of the module, such as `train=False`.
    """
    path, metadata = Path(path).expanduser(), dict[str, str]()
    if path.is_dir() and not has_shards(path):
        stored = _flat(read_orbax(path))
    else:
        arrays, metadata = read_safetensors(path)
        separator = "/" if any("/" in name for name in arrays) else "."
        stored = {tuple(k.split(separator)): v for k, v in arrays.items() if not k.startswith("#")}
    if any(not 0 < len(key_path) <= MAX_DEPTH for key_path in stored):
        raise InputError(f"{path} must hold arrays under names with 1 to {MAX_DEPTH} levels.")
    stored = _unboxed({at: array for at, array in stored.items() if "opt_state" not in at})
    if within is not None and not (stored := _below(tuple(str(within).split(".")), stored)):
        raise InputError(f"{path} has nothing under {within}; check within.")

    settings = {"mean": mean, "std": std, "outputs": outputs, "random": random, **options}
    if isinstance(module, nnx.Module):
        model = Classifier.from_flax(
            _filled(for_inference(module, random), stored, path), **settings
        )
    elif isinstance(module, linen.Module):
        model = Classifier.from_flax(module, _variables(stored, path), **settings)
        model = model.replace(network=_CheckedLinen(**vars(model.network), path=path))
    else:
        raise InputError(f"Expected an instance of a Flax module, not {module!r}.")
    if "advjax" not in metadata:
        return model
    saved = load(path, like=model)
    if mean is not None or std is not None:
        raise InputError(f"{path} was saved with its own mean and std; leave them out.")
    if peeled(saved)[0].random != random:
        raise InputError(f"{path} was saved with random={not random}; give the same.")
    if outputs not in ("logits", peeled(saved)[0].outputs):
        raise InputError(f'{path} was saved with outputs="logits"; leave out outputs.')
    return saved


def _filled(module: nnx.Module, stored: Arrays, path: Path) -> nnx.Module:
    graphdef, streams, state = nnx.split(module, nnx.RngState, ...)  # type: ignore[misc]
    weights = nnx.to_pure_dict(state)
    wanted, seeds = _flat(weights), _flat(nnx.to_pure_dict(streams))
    if not any({"params", "batch_stats"} & set(at) for at in wanted):
        # A TrainState keeps apart what a module holds together.
        stored = {
            tuple(name for name in at if name not in ("params", "batch_stats")): array
            for at, array in stored.items()
        }
    fits = collections.Counter(at[:i] for at in stored for i in range(len(at)) if at[i:] in wanted)
    most = max(fits.values(), default=0)
    stored = _below(_only([root for root in fits if fits[root] == most], path), stored)
    stored = {
        at: array
        for at, array in stored.items()
        if at in wanted or not (at in seeds or "rngs" in at or at == ("step",))
    }
    _check(path, stored, wanted)
    weights = jax.tree.map_with_path(
        lambda at, like: cast_array(
            stored[_place(at)], jnp.result_type(like), "/".join(_place(at)), path
        ),
        weights,
    )
    module = nnx.merge(graphdef, streams, state)
    nnx.update(module, weights)
    return module


def _variables(stored: Arrays, path: Path) -> dict[str, Any]:
    """A linen module's collections, from wherever in the checkpoint they are."""
    roots = {at[:i] for at in stored for i, name in enumerate(at) if name == "params"}
    roots -= {root[:-1] for root in roots if root[-1:] == ("params",)}  # Variables as `params`.
    if not roots:
        return {"params": _unflatten_arrays(stored, path)}
    stored = {at: array for at, array in _below(_only(roots, path), stored).items() if at}
    key_paths: dict[str, set[Place]] = collections.defaultdict(set)
    for at in stored:
        key_paths[at[0]].add(at[1:])
    # Counters, and second copies such as a moving average, are not collections.
    kept = {name for name, paths in key_paths.items() if paths != key_paths.get("params")}
    kept.add("params")
    return _unflatten_arrays(
        {at: array for at, array in stored.items() if at[0] in kept and len(at) > 1}, path
    )


def _unflatten_arrays(arrays: Arrays, path: Path) -> dict[str, Any]:
    prefixes = {at[:length] for at in arrays for length in range(len(at))}
    if conflicts := prefixes & arrays.keys():
        name = "/".join(min(conflicts))
        raise InputError(f"{name} is both an array and a group of arrays in {path}; save it again.")
    return traverse_util.unflatten_dict(arrays)


@dataclasses.dataclass(frozen=True)
class _CheckedLinen(LinenNetwork):
    """linen ignores a weight that it has no use for, so a module with too few layers would run."""

    path: Path = dataclasses.field(compare=False)

    def _apply(self, params: Any, inputs: jax.Array, key: jax.Array | None, **extra: Any) -> Any:
        wanted = jax.eval_shape(
            lambda x: linen.unbox(self.module.init(jax.random.key(0), x, **dict(self.options))),
            jax.ShapeDtypeStruct(inputs.shape, inputs.dtype),
        )
        wanted.pop("perturbations", None)
        _check(self.path, _flat({name: params.get(name) for name in wanted}), _flat(wanted))
        return super()._apply(params, inputs, key, **extra)


def _check(path: Path, stored: Arrays, wanted: Arrays) -> None:
    shapes = {"/".join(at): np.shape(like) for at, like in wanted.items()}
    check_shapes(path, {"/".join(at): array for at, array in stored.items()}, shapes)


def _only(roots: Collection[Place], path: Path) -> Place:
    """The one place that holds a model; or the top, if that is among them or there is none."""
    if len(roots) > 1 and () not in roots:
        choices = " or ".join(f'within="{".".join(root)}"' for root in sorted(roots))
        raise InputError(f"{path} holds several models; choose with {choices}.")
    return min(roots, default=())


def _flat(tree: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    return {_place(at): leaf for at, leaf in leaves if not isinstance(leaf, str)}


def _place(key_path: Any) -> Place:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in key_path)


def _unboxed(arrays: Arrays) -> Arrays:
    """Flax stores a variable as a node whose one child is "value"."""
    children = collections.Counter(at[:-1] for at in arrays)
    return {
        at[:-1] if at[-1] == "value" and len(at) > 1 and children[at[:-1]] == 1 else at: a
        for at, a in arrays.items()
    }


def _below(root: Place, arrays: Arrays) -> Arrays:
    return {at[len(root) :]: array for at, array in arrays.items() if at[: len(root)] == root}
