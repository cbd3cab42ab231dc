"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """A field that shapes the compiled program, so that changing it recompiles."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(static, dataclasses.field)
)
class Frozen:
    """Subclasses are frozen dataclasses whose fields are pytree leaves, unless `static`.

    >>> class Scale(Frozen):
    ...     factor: float
    ...     name: str = static(default="scale")
    >>> jax.tree.leaves(Scale(factor=2))
    [2.0]
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, kw_only=True)(cls))  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        leaves = [field.name for field in fields if field.name not in fixed]

        def flatten(node: Self) -> tuple[list[Any], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in leaves]
            return children, tuple(getattr(node, name) for name in fixed)

        def unflatten(constants: tuple[Any, ...], children: Any) -> Any:
            # JAX unflattens with placeholder leaves, which `validate` must not see.
            node = object.__new__(cls)
            vars(node).update(zip(fixed + leaves, (*constants, *children), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __post_init__(self) -> None:
        self.validate()
        # 1, 1.0 and np.float32(1) would each compile a program of their own.
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if _is_real_valued(field) and _is_concrete_number(value):
                vars(self)[field.name] = float(value)

    def validate(self) -> None:
        """Raises `InputError` if a field has a value that makes no sense."""

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def select[Tree](condition: Any, if_true: Tree, if_false: Any) -> Tree:
    """`jnp.where` over two pytrees of the same structure."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def _is_real_valued(field: dataclasses.Field[Any]) -> bool:
    is_exempt = field.metadata.get("static") or field.metadata.get("keep_dtype")
    return not is_exempt and field.type not in (int, bool, "int", "bool")


def _is_concrete_number(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        return False
    if isinstance(value, jax.Array | np.ndarray):
        return value.ndim == 0 and jax.dtypes.issubdtype(value.dtype, np.number)
    return isinstance(value, int | float | np.number)
