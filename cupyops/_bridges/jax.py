"""JAX arrays: one primitive for all operators, which launches on XLA's buffers and stream.

A `custom_vjp` would be differentiated before it is batched: under `grad(vmap(model))`, an adder's weight
gradient would take a call for each example, and `eta` would normalise each.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from cupyops import _dtypes
from cupyops._arrays import PACK_BYTES, Array, compute_type, dense
from cupyops._bridges import capsules
from cupyops._bridges.programs import HostProgram
from cupyops._bridges.scalars import scalar
from cupyops._operator import Operator, Settings


class _Spec(NamedTuple):
    """The static part of a call."""

    operator: Operator
    settings: Settings
    given: tuple[bool, ...]  # for each array argument, whether it is not None

    def __repr__(self) -> str:
        return f"{self.operator.name}{tuple(self.settings)}"

    def fill(self, values: Sequence[Any]) -> list[Any]:
        """The array arguments, given a value for each that is not None."""
        remaining = iter(values)
        return [next(remaining) if given else None for given in self.given]

    def flags(self, flags: Sequence[bool]) -> list[bool]:
        return [bool(flag) for flag in self.fill(flags)]

    def resolve(self, operands: Sequence[Any]) -> tuple[Array, ...]:
        layouts = self.operator.resolve(self.fill(operands), self.settings)
        if self.operator.narrows:  # so that neither its inputs nor its results are copied to another type
            return tuple(r._replace(dtype=jax.dtypes.canonicalize_dtype(r.dtype).name) for r in layouts)
        return layouts


def call(operator: Operator, arrays: Sequence[Any], settings: Settings, out: Any = None) -> Any:
    if out is not None:
        raise TypeError("out cannot be used with JAX arrays, which are immutable; use the result")
    # Scalars are traced too, so that a new value compiles nothing.
    values = [a if isinstance(a, jax.Array) else scalar(operator, i, a, "JAX") for i, a in enumerate(arrays)]
    spec = _Spec(operator, settings, tuple(value is not None for value in values))
    results = _apply(spec, *[value for value in values if value is not None])
    return results[0] if len(results) == 1 else tuple(results)


class _Jax:
    """JAX as a `Framework`."""

    xp: Any = jnp
    call = staticmethod(call)

    def dtype(self, array: jax.Array) -> str:
        return array.dtype.name

    def cast(self, array: jax.Array, dtype: str) -> jax.Array:
        """Without x64, float64 stands for float32."""
        return jax.lax.convert_element_type(array, jax.dtypes.canonicalize_dtype(dtype))


_JAX = _Jax()
_call_p = Primitive("cupyops")
# Linear in the tangents that follow the call's arrays and index results. Reverse mode only transposes it.
_tangent_p = Primitive("cupyops_tangent")


def _describe(array: Any, batch_axes: int = 0) -> Array:
    """XLA gives a callback row-major buffers."""
    return dense(array.shape[batch_axes:], array.dtype.name)


@functools.partial(jax.jit, static_argnums=0)
def _apply(spec: _Spec, *arrays: jax.Array) -> list[jax.Array]:
    arrays = tuple(map(jnp.asarray, arrays))  # under `disable_jit`, scalars arrive as they are
    if any(jax.export.is_symbolic_dim(extent) for array in arrays for extent in array.shape):
        raise _not_exported(spec)
    # A Python scalar that went through `jit` is weakly typed, and must still not promote.
    weak = [a.ndim == 0 and jax.typeof(a).weak_type and a.dtype.name in _dtypes.ITEMSIZE for a in arrays]
    operands = [0.0 if is_weak else _describe(array) for array, is_weak in zip(arrays, weak, strict=True)]
    layouts = spec.resolve(operands)
    wide = compute_type(*operands, *layouts)
    # Integers alone have a float64 result, which JAX may not have.
    narrowed = jax.dtypes.canonicalize_dtype(wide) != wide
    inputs = [
        _JAX.cast(a, wide) if is_weak or narrowed else a for a, is_weak in zip(arrays, weak, strict=True)
    ]
    results = _call_p.bind(*_vary_together(inputs), spec=spec)
    return [_JAX.cast(result, layout.dtype) for result, layout in zip(results, layouts, strict=True)]


def _vary_together(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Under `shard_map`, this is what sums the gradient of a replicated array over the shards."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*varying) - own, key=str)) for own in varying]
    return [
        jax.lax.pcast(a, axes, to="varying") if axes else a for a, axes in zip(arrays, missing, strict=True)
    ]


def _abstract(*avals: Any, spec: _Spec, **_: Any) -> list[Any]:
    if any(axis is not None for aval in avals for axis in aval.sharding.spec):
        raise ValueError("cupyops cannot partition explicitly sharded arrays; call it inside jax.shard_map")
    sharding = avals[0].sharding.update(spec=PartitionSpec())
    layouts = spec.resolve([_describe(aval) for aval in avals])
    return [
        avals[0].update(shape=r.shape, dtype=jnp.dtype(r.dtype), weak_type=False, sharding=sharding)
        for r in layouts
    ]


def _eager(*arrays: jax.Array, spec: _Spec) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _apply(spec, *arrays)


def _program_arguments(spec: _Spec, arrays: Sequence[Any]) -> tuple[Operator, list[Any], Settings, Any]:
    operands = [_describe(array) for array in arrays]
    return spec.operator, spec.fill(operands), spec.settings, spec.resolve(operands)


def _on_cpu(*arrays: jax.Array, spec: _Spec) -> list[jax.Array]:
    program = HostProgram(*_program_arguments(spec, arrays))
    return _launch(spec, arrays, 0, lambda context, device, pointers: program.run(pointers, 0, None))


def _on_gpu(*arrays: jax.Array, spec: _Spec) -> list[jax.Array]:
    from cupyops._bridges.gpu import GpuProgram
    from cupyops._runtime.program import Stream

    # Any local GPU may get the call, and XLA must know the size of the workspace before it runs.
    devices = [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    programs = {device: GpuProgram(*_program_arguments(spec, arrays), device) for device in devices}
    workspace = max(program.workspace for program in programs.values())

    def run(context: Any, device: int, pointers: list[int]) -> None:
        if any(pointer % PACK_BYTES for pointer in pointers):
            raise ValueError(f"a JAX array is not aligned to {PACK_BYTES} bytes; pass a copy")
        scratch = pointers.pop() if workspace else 0
        programs[device].run(pointers, scratch, Stream(context.stream))

    return _launch(spec, arrays, workspace, run)


def _launch(spec: _Spec, arrays: Sequence[Any], workspace: int, run: Callable[..., None]) -> list[jax.Array]:
    """Have XLA call `run` with the addresses of the arguments, the results and any workspace."""
    layouts = spec.resolve([_describe(array) for array in arrays])
    outputs = [jax.ShapeDtypeStruct(layout.shape, layout.dtype) for layout in layouts]
    if workspace:
        outputs.append(jax.ShapeDtypeStruct((workspace,), "uint8"))

    def callback(context: Any, results: Sequence[Any], *inputs: Any) -> None:
        buffers = [*spec.fill(inputs), *results]
        pointers = [0 if buffer is None else capsules.address(buffer.__dlpack__()) for buffer in buffers]
        run(context, results[0].__dlpack_device__()[1], pointers)

    return buffer_callback(callback, outputs)(*arrays)[: len(layouts)]


def _not_exported(spec: _Spec) -> NotImplementedError:
    return NotImplementedError(
        f"jax.export cannot serialize {spec.operator.name}, nor give it symbolic shapes: cupyops launches "
        "its kernels from a Python callback. Save the parameters, and jit the function where it is to run"
    )


def _lower(launch: Callable[..., Any], context: Any, *arrays: Any, spec: _Spec) -> Any:
    if context.module_context.lowering_parameters.for_export:
        raise _not_exported(spec)
    return mlir.lower_fun(launch)(context, *arrays, spec=spec)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, spec: _Spec) -> tuple[Any, Any]:
    wanted = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    spec.operator.check_wanted(spec.flags(wanted))
    given = [tangent for tangent in tangents if type(tangent) is not ad.Zero]
    results, positions = _call_p.bind(*arrays, spec=spec), spec.operator.index_results
    indices = [results[position] for position in positions]
    tangents = _tangent_p.bind(*arrays, *indices, *given, spec=spec, wanted=wanted)
    return results, [
        ad.Zero(jax.typeof(tangent).to_tangent_aval()) if position in positions else tangent
        for position, tangent in enumerate(tangents)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, spec: _Spec, wanted: Sequence[bool]) -> list[Any]:
    arrays = spec.fill([jnp.asarray(array) for array in operands[: len(wanted)]])
    positions = spec.operator.index_results
    indices = [jnp.asarray(result) for result in operands[len(wanted) :][: len(positions)]]
    grad_outputs = [
        None if position in positions else jnp.asarray(ad.instantiate_zeros(cotangent))
        for position, cotangent in enumerate(cotangents)
    ]
    flags = spec.flags(wanted)
    gradients = spec.operator.backward(_JAX, flags, grad_outputs, arrays, spec.settings, indices)
    fitted = [_fit(g, array) for g, array, flag in zip(gradients, arrays, flags, strict=True) if flag]
    return [None] * (len(wanted) + len(indices)) + fitted


def _fit(gradient: jax.Array, array: jax.Array) -> jax.Array:
    """Summed over the axes along which its array was broadcast, and of its type."""
    shape = (1,) * (gradient.ndim - array.ndim) + array.shape
    axes = tuple(axis for axis, extent in enumerate(shape) if extent != gradient.shape[axis])
    return gradient.sum(axes).reshape(array.shape).astype(array.dtype)


def _push_forward(*operands: Any, spec: _Spec, wanted: Sequence[bool]) -> list[jax.Array]:
    arrays = [jnp.asarray(array) for array in operands[: len(wanted)]]
    given = map(jnp.asarray, operands[-sum(wanted) :])
    tangents = spec.fill([next(given) if flag else None for flag in wanted])
    found = spec.operator.push_forward(_JAX, tangents, spec.fill(arrays), spec.settings)
    return [
        jnp.zeros_like(arrays[0], r.dtype, r.shape) if tangent is None else _JAX.cast(tangent, r.dtype)
        for tangent, r in zip(found, spec.resolve([_describe(array) for array in arrays]), strict=True)
    ]


def _tangent_jvp(operands: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> tuple[Any, Any]:
    """Arrays that do not move are closed over, since zeros would count as a tangent of a constant."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def function(moved: dict[int, Any]) -> list[jax.Array]:
        return _push_forward(*(dict(enumerate(operands)) | moved).values(), **parameters)

    return jax.jvp(function, ({i: operands[i] for i in moving},), (moving,))


def _tangent_batch(
    operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any
) -> tuple[Any, list[int]]:
    results = jax.vmap(functools.partial(_push_forward, **parameters), tuple(axes))(*operands)
    return results, [0] * len(results)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, spec: _Spec) -> tuple[Any, list[int]]:
    mapped = [axis is not None for axis in axes]
    arrays = [
        jnp.asarray(a) if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(arrays, axes, strict=True)
    ]
    layouts = spec.resolve([_describe(*pair) for pair in zip(arrays, mapped, strict=True)])
    results = spec.operator.batch(_JAX, spec.flags(mapped), spec.fill(arrays), spec.settings, layouts)
    if results is None:

        def one(items: Sequence[Any]) -> list[jax.Array]:
            return _apply(spec, *[a if item is None else item for a, item in zip(arrays, items, strict=True)])

        results = jax.lax.map(one, [a if flag else None for a, flag in zip(arrays, mapped, strict=True)])
    return results, [0] * len(layouts)


for _primitive in (_call_p, _tangent_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_abstract)

_call_p.def_impl(_eager)
mlir.register_lowering(_call_p, functools.partial(_lower, _on_cpu), platform="cpu")
mlir.register_lowering(_call_p, functools.partial(_lower, _on_gpu), platform="cuda")
ad.primitive_jvps[_call_p] = _jvp
batching.primitive_batchers[_call_p] = _batch

ad.primitive_transposes[_tangent_p] = _transpose
_tangent_p.def_impl(_push_forward)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_push_forward))
ad.primitive_jvps[_tangent_p] = _tangent_jvp
batching.primitive_batchers[_tangent_p] = _tangent_batch
