"""XlaCallModule: a StableHLO module, as jax2tf saves one, called through `jax.export`."""

import dataclasses
import functools
import io
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.errors import InvalidArgumentError, UnimplementedError
from jaxops.kernels import Array, kernel, require
from jaxops.schema.tensors import PartialShape, compatible, format_shape

_FIRST_VERSION = 5  # the first that is a portable artefact with no `dim_args_spec`

Types = tuple[jax.ShapeDtypeStruct, ...]


def _with_entry(module: Any, platform: int | None, arguments: Types, results: tuple[np.dtype, ...]) -> None:
    """Give the module a new `main` for these shapes, which also converts where JAX holds 64 bits in 32."""
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import func, stablehlo
    from jax.interpreters import mlir

    def tensor(shape: Any, dtype: np.dtype) -> Any:
        return ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype))

    symbols = ir.SymbolTable(module.operation)
    old: Any = symbols["main"]
    taken, given = list(old.type.inputs)[platform is not None :], list(old.type.results)
    require(
        all(isinstance(type, ir.RankedTensorType) for type in taken + given),
        "the module has ordered effects, such as prints or callbacks; export it without them",
        UnimplementedError,
    )
    require(
        (len(taken), len(given)) == (len(arguments), len(results)),
        f"the module has {len(taken)} arguments and {len(given)} results, "
        f"not {len(arguments)} and {len(results)}",
    )
    for index, (wanted, found) in enumerate(zip(taken, arguments)):
        shape = tuple(size if size >= 0 else None for size in wanted.shape)
        require(
            compatible(shape, found.shape),
            f"argument {index} must have shape {format_shape(shape)}, not {list(found.shape)}",
        )
    ir.SymbolTable.set_symbol_name(old, "exported_main")
    ir.SymbolTable.set_visibility(old, "private")
    returned = [tensor(type.shape, dtype) for type, dtype in zip(given, results)]
    with ir.InsertionPoint(module.body):
        taking = [tensor(x.shape, x.dtype) for x in arguments]
        main: Any = func.FuncOp("main", ir.FunctionType.get(taking, returned))
    with ir.InsertionPoint(main.add_entry_block()):
        values = [
            stablehlo.convert(
                type, stablehlo.convert(ir.RankedTensorType.get(x.type.shape, type.element_type), x)
            )
            for type, x in zip(taken, main.arguments)
        ]
        if platform is not None:
            choice = ir.Attribute.parse(f"dense<{platform}> : tensor<i32>")
            values.insert(0, stablehlo.convert(old.type.inputs[0], stablehlo.constant(choice)))
        call = func.CallOp(given, ir.FlatSymbolRefAttr.get("exported_main"), values)
        func.ReturnOp([stablehlo.convert(type, x) for type, x in zip(returned, call.results)])


@functools.lru_cache(maxsize=64)
def _specialised(
    serialized: bytes, platform: int | None, arguments: Types, results: tuple[np.dtype, ...], asserts: bool
) -> jax.export.Exported:
    """The module for one platform, with every symbolic dimension worked out."""
    from jax.extend import mlir as artefacts
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects import stablehlo
    from jax.interpreters import mlir

    with mlir.make_ir_context(), ir.Location.unknown():
        try:
            module = artefacts.deserialize_portable_artifact(serialized)
            _with_entry(module, platform, arguments, results)
            module.operation.write_bytecode(bytecode := io.BytesIO())
            refined = artefacts.refine_polymorphic_shapes(
                bytecode.getvalue(),
                enable_shape_assertions=asserts,
                validate_static_shapes=True,
                enable_shardy=True,
            )
        except jax.errors.JaxRuntimeError as error:
            shapes, reason = [list(x.shape) for x in arguments], str(error).splitlines()[0]
            raise InvalidArgumentError(f"cannot call the module on the shapes {shapes}: {reason}") from None
        main: Any = ir.SymbolTable(ir.Module.parse(refined).operation)["main"]
        sizes = [tuple(type.shape) for type in main.type.results]
    # Only an export makes an Exported, so export something of the same type and replace its module.
    stand_in = jax.jit(
        lambda *_: [jnp.zeros(shape, dtype) for shape, dtype in zip(sizes, results)], keep_unused=True
    )
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    return dataclasses.replace(
        jax.export.export(stand_in, platforms=["cpu"], disabled_checks=anywhere)(*arguments),
        mlir_module_serialized=artefacts.serialize_portable_artifact(
            refined, stablehlo.get_current_version(), True
        ),
    )


def _opaque(call: Callable[..., list[Array]], args: list[Array]) -> list[Array]:
    """A module has no derivative of its own. Where jax2tf saved one, no cotangent gets this far."""

    def backward(_: None, cotangents: list[Array]) -> tuple[None, ...]:
        require(
            all(isinstance(x, jax.custom_derivatives.SymbolicZero) for x in cotangents),
            "a StableHLO module has no gradient; save it with jax2tf's with_gradient=True",
            UnimplementedError,
        )
        return (None,) * len(args)

    mapped = jax.custom_batching.sequential_vmap(lambda *xs: call(*xs))
    function = jax.custom_vjp(lambda *xs: mapped(*xs))
    function.defvjp(lambda *xs: (mapped(*(x.value for x in xs)), None), backward, symbolic_zeros=True)
    return function(*args)


# The module says by itself whether it has tokens or Shardy's annotations.
@kernel("XlaCallModule", ignores=["has_token_input_output", "use_shardy_partitioner"])
def call_module(
    args: list[Array],
    *,
    version: int,
    module: bytes,
    Sout: tuple[PartialShape, ...],
    Tout: tuple[np.dtype, ...],
    dim_args_spec: tuple[str, ...],
    platforms: tuple[str, ...],
    function_list: tuple[Any, ...],
    disabled_checks: tuple[str, ...],
) -> list[Array]:
    require(
        version >= _FIRST_VERSION and not dim_args_spec,
        f"the module has version {version}, from before mid-2023; export it again with a newer JAX",
        UnimplementedError,
    )
    require(
        not function_list,
        "the module calls back into TensorFlow functions; export it without call_tf_graph=True",
        UnimplementedError,
    )
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args)

    def on(platform: int | None) -> Any:
        return _specialised(module, platform, types, Tout, "shape_assertions" not in disabled_checks).call

    # A module for one platform is tried on any: only its custom calls tie it to that one.
    if len(platforms) > 1:
        versions = {name.lower(): on(index) for index, name in enumerate(platforms)}
        call = functools.partial(lax.platform_dependent, default=on(0), **versions)
    else:
        call = on(None)
    results = _opaque(call, args)
    for shape, result in zip(Sout, results):
        require(
            compatible(shape, result.shape),
            f"the module gave shape {list(result.shape)}, not {format_shape(shape)}",
        )
    return results
