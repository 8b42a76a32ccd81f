"""Run a kernel's probe before a launch that has not been checked yet.

A launch's addresses follow from the kernel, the grid, the scalars and the extents of the tensors' storages; and from
the tensors' values only where the probe says so. A launch that repeats these goes straight to the reader's own binary,
with no synchronisation, so it can be timed or captured in a graph.
"""

import linecache
import re
import tempfile
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton._C.libtriton import ir, passes
from triton.compiler import IRSource, make_backend
from triton.tools.tensor_descriptor import TensorDescriptor

from fla_edu.runtime.guard import probe
from fla_edu.runtime.interpreter.watch import Access, tensors_in

MOST = 4096  # launches to remember
NONE = 2**63 - 1  # in the table: no access has strayed


class Stray(NamedTuple):
    access: Access
    places: list[tuple[str, int]]


class Compiled(NamedTuple):
    probe: probe.Probe
    binary: Any


class Passed(NamedTuple):
    """A launch that had no stray access, and the tensors whose values that rests on."""

    probe: probe.Probe
    tensors: list[weakref.ref[Tensor]]
    versions: list[int]
    integer_stores: int


def compile_probe(binary: Any) -> Compiled | None:
    """The probe of a compiled kernel, or None if it cannot have one."""
    if "ttir" not in binary.asm or not probe.can_probe(binary.asm["ttir"]):
        warnings.warn(f"{binary.name} uses Gluon or assembly for memory: its addresses are not checked", stacklevel=5)
        return None
    target = binary.metadata.target
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.ttir")  # Triton reads IR from a file
        path.write_text(binary.asm["ttir"], encoding="utf-8")
        context = ir.context()
        module = IRSource(str(path), context, make_backend(target)).module
        manager = ir.pass_manager(context)
        passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
        manager.run(module, "probe")
        rewritten = probe.rewrite(str(module))
        path.write_text(rewritten.ir, encoding="utf-8")
        warps = binary.metadata.num_warps if rewritten.writes else 16  # less code for a thread, so a quicker build
        options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}
        compiled = triton.compile(str(path), target, options)
    # The launcher knows the IR's `f64` only as `fp64`.
    compiled.src.signature = {n: re.sub(r"^f(?=\d)", "fp", kind) for n, kind in compiled.src.signature.items()}
    return Compiled(rewritten, compiled)


def _afresh(binary: Any) -> Any:
    """Triton's cache keeps the file in which a kernel first stood, and a restart gives a notebook's cell another."""
    options = {"num_warps": binary.metadata.num_warps, "num_stages": binary.metadata.num_stages}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        return triton.compile(binary.src, binary.metadata.target, options | {"enable_fp_fusion": True})


def _described(value: Any) -> Any:
    """All of an argument that an address can depend on, but for a tensor's values."""
    if isinstance(value, Tensor):
        return value.dtype, value.storage_offset(), value.untyped_storage().nbytes()
    if isinstance(value, (tuple, list)):
        return tuple(map(_described, value))
    if isinstance(value, tl.constexpr):
        return _described(value.value)
    if tensors_in(value):  # a descriptor, or a tensor under another dtype
        return _described(list(vars(value).values()))
    return type(value), value if isinstance(value, Hashable) else None  # Triton refuses such an argument


def _flat(value: Any, kind: Any) -> Iterator[Any]:
    """An argument as the IR takes it. `kind` is its entry in the kernel's signature."""
    if isinstance(kind, tuple):
        for member in zip(value, kind, strict=True):
            yield from _flat(*member)
    elif isinstance(value, TensorDescriptor):
        rounding = [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []  # not in Triton 3.6
        yield from (*tensors_in(value), *value.shape, *value.strides, value.padding == "nan", *rounding)
        yield from (*value.shape, *value.strides)
    elif kind != "constexpr":
        unsigned = kind in ("u8", "u16", "u32", "u64") and value >> int(kind[1:]) - 1  # the IR's integers have no sign
        yield from tensors_in(value) or [value - 2 ** int(kind[1:]) if unsigned else value]


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _search(compiled: Compiled, grid: tuple[int, ...], values: list[Any], wanted: int) -> list[int]:
    """Launch the probe, and return its table. The reader's tensors are left as they are."""
    device, storages = _device(), {}
    table = [0] * (probe.TENSORS + 2)
    table[probe.FIRST], table[probe.WANTED], table[probe.LOW], table[probe.HIGH] = NONE, wanted, NONE, -NONE
    arguments, count = [], 0
    for x in values:
        if isinstance(x, Tensor):
            storage, count = x.untyped_storage(), count + 1
            if (key := (storage.data_ptr(), storage.nbytes())) not in storages:
                whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(storage)
                storages[key] = whole.to(device, copy=compiled.probe.writes)
            table += storage.nbytes(), storages[key].data_ptr()
            x = (count << probe.SHIFT) + x.storage_offset() * x.element_size()
        arguments.append(x)
    words = torch.tensor([*table, 0, 0], dtype=torch.int64, device=device)
    compiled.binary[grid](words, *arguments)
    return words.tolist()


def _stray(name: str, compiled: Compiled, grid: tuple[int, ...], flat: list[tuple[str, Any]]) -> Stray | None:
    values = [x for _, x in flat]
    if (number := _search(compiled, grid, values, -1)[probe.FIRST]) == NONE:
        return None
    table = _search(compiled, grid, values, number)
    program, site = divmod(number, len(compiled.probe.sites))
    kind, places = compiled.probe.sites[site]
    tensors = [(argument, x) for argument, x in flat if isinstance(x, Tensor)]
    addresses, source = np.array([table[probe.LOW], table[probe.HIGH]]), None
    if 1 <= (n := round(table[probe.LOW] / 2**probe.SHIFT)) <= len(tensors):
        source = tensors[n - 1]
        addresses += source[1].untyped_storage().data_ptr() - (n << probe.SHIFT)
    x, y, z = map(int, np.unravel_index(program, grid))
    return Stray(Access(name, kind, (x, y, z), addresses, tensors, False, source), places)


def _followed(of: probe.Probe, arguments: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values an address may depend on."""
    if not (of.follows_floats or of.loads_integers):
        return []
    tensors = tensors_in(tuple(arguments.values()))
    return [x for x in tensors if of.follows_floats or not x.is_floating_point()]


class Checks:
    """The probes that are compiled, and the launches that have passed them."""

    def __init__(self) -> None:
        self.probes: dict[str, Compiled | None] = {}
        self.passed: dict[Any, Passed] = {}
        self.integer_stores = 0  # launches that store integers: a tensor's version does not count those

    def _holds(self, passed: Passed, arguments: dict[str, Any]) -> bool:
        tensors = _followed(passed.probe, arguments)
        if tensors and passed.integer_stores != self.integer_stores:
            return False
        # A tensor made in inference mode has no version.
        now = zip(tensors, passed.tensors, passed.versions, strict=True)
        return all(x is was() and not x.is_inference() and x._version == version for x, was, version in now)

    def find(
        self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], build: Callable[[], Any]
    ) -> Stray | None:
        """The first stray access that a launch would make. `build` returns the kernel's binary for it."""
        defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
        arguments = defaults | dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        grid = (*map(int, grid(arguments) if callable(grid) else grid), 1, 1)[:3]
        key = kernel, grid, *arguments, *map(_described, arguments.values())
        capturing = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()  # nothing can be read back
        passed = self.passed.get(key)
        if not passed or not (capturing or self._holds(passed, arguments)):
            if capturing:
                raise RuntimeError(
                    f"{kernel.fn.__name__} cannot have its addresses checked inside a CUDA graph: "
                    "launch it once before the capture, with the same sizes"
                )
            binary = build()
            if binary.hash not in self.probes:
                self.probes[binary.hash] = compile_probe(binary)
            if not (compiled := self.probes[binary.hash]):
                return None
            signature = binary.src.signature
            flat = [(name, x) for name in kernel.arg_names for x in _flat(arguments[name], signature[name])]
            if stray := _stray(kernel.fn.__name__, compiled, grid, flat):
                files = [file for file, _ in stray.places]
                moved = kernel.fn.__code__.co_filename not in files or not all(map(linecache.getlines, files))
                if moved and (compiled := compile_probe(_afresh(binary))):
                    self.probes[binary.hash] = compiled
                    return _stray(kernel.fn.__name__, compiled, grid, flat)
                return stray
            if len(self.passed) >= MOST:
                self.passed.clear()
            tensors = _followed(compiled.probe, arguments)
            versions = [0 if x.is_inference() else x._version for x in tensors]
            passed = Passed(compiled.probe, [weakref.ref(x) for x in tensors], versions, self.integer_stores)
            self.passed[key] = passed
        self.integer_stores += passed.probe.stores_integers
        return None
