"""Runs the Metal kernels on the CPU, standing in for mx.fast.metal_kernel.

It compiles the source that MLX generates, runs it under the `metal` target's own launch code,
and fails on what Metal would refuse or get wrong: see `Kernel.__call__`.
"""

import ctypes
import itertools
import shutil
import sys
import threading
import weakref

import mlx.core as mx
import numpy as np
from native import COMPILER

import kvcache.targets
from kvcache.spec.arguments import TARGETS, requested_target
from kvcache.targets import selftest
from kvcache.targets.kernels import KernelTarget

from . import metal_rules, tracing
from .buffers import Buffer, dense_view, raw_view
from .compiler import compile_kernel, runtime
from .generated import generated_source

USABLE = sys.platform == "linux" and mx.default_device() == mx.cpu and bool(shutil.which(COMPILER))

launches = []
"""The names of the latest kernels run."""

_TICKETS = {
    "storage": ("ticket", "next_ticket"),
    "source": ("source_ticket", "next_source_ticket"),
    "ring": ("ring_ticket", "next_ring_ticket"),
}
_WRITTEN = "storage", "ring"
_last_tickets = {}
_extents = {}
"""By address, the shape of storage that kernels see a view of."""
_seeds = itertools.count()
_lock = threading.RLock()


def _check_tickets(named):
    """A launch on a buffer must bind the ticket that the last launch on it produced."""
    for name, (ticket, _) in _TICKETS.items():
        if name in named:
            assert ticket in named, f"`{name}` is bound without a ticket"
            expected = _last_tickets.get(id(named[name]), [named[ticket]])
            assert any(named[ticket] is t for t in expected), f"a launch skipped `{name}`'s ticket"


def _record_tickets(named, outputs):
    fresh = {}
    for name, (_, next_ticket) in _TICKETS.items():
        if name in named:
            fresh.setdefault(id(named[name]), []).append(outputs[next_ticket])
            if id(named[name]) not in _last_tickets:
                weakref.finalize(named[name], _last_tickets.pop, id(named[name]), None)
    _last_tickets.update(fresh)


class Kernel:
    def __init__(self, name, input_names, output_names, source, header, ensure_row_contiguous):
        self.definition = {k: v for k, v in locals().items() if k != "self"}
        self.variants, self.dtypes = {}, None

    def _variant(self, inputs, options):
        key = *((x.dtype, x.ndim == 0, x.size < 8) for x in inputs), *options["output_dtypes"]
        # On CUDA, MLX keeps running the code of the first dtypes. Storage is only ever cast.
        names = self.definition["input_names"]
        dtypes = [x.dtype for name, x in zip(names, inputs, strict=True) if name not in _TICKETS]
        self.dtypes = self.dtypes or dtypes + options["output_dtypes"]
        assert self.dtypes == dtypes + options["output_dtypes"], (
            "one kernel text, two sets of dtypes"
        )
        if key not in self.variants:
            source = generated_source(self.definition, inputs, options)
            self.variants[key] = compiled = compile_kernel(source)
            metal_rules.check_variant(
                source, compiled.buffers, compiled.library.threadgroup_bytes()
            )
        return self.variants[key]

    def __call__(self, *, inputs, **options):
        if tracing.now.launches is not None:
            return tracing.note(self, inputs, options)
        if self.definition["ensure_row_contiguous"]:
            inputs = [x if raw_view(x).flags.c_contiguous else mx.contiguous(x) for x in inputs]
        named = dict(zip(self.definition["input_names"], inputs, strict=True))
        views = {name: raw_view(x) for name, x in named.items()}
        for name in _TICKETS.keys() & views.keys():
            bound = views[name]
            views[name] = dense_view(
                bound, None if any(bound.strides) else _extents.get(bound.ctypes.data)
            )
        shapes = zip(options["output_shapes"], options["output_dtypes"], strict=True)
        outputs = dict(
            zip(self.definition["output_names"], itertools.starmap(mx.zeros, shapes), strict=True)
        )
        for name, array in outputs.items():
            views[name] = raw_view(array)
            views[name][...] = np.iinfo(views[name].dtype).max  # NaN, in every float type
        with _lock:
            metal_rules.check_launch(options["grid"], options["threadgroup"])
            _check_tickets(named)
            self._run(self._variant(inputs, options), views, outputs, options)
            _record_tickets(named, outputs)
            launches[:] = [*launches[-99:], self.definition["name"].removeprefix("kvcache_")]
        return list(outputs.values())

    def _run(self, compiled, views, outputs, options):
        for name, view in views.items():
            in_order = view.flags.c_contiguous or f"{name}_strides" in compiled.buffers
            assert in_order, f"`{name}` is strided, and the kernel reads it as if it were not"
        buffers = {name: Buffer(view) for name, view in views.items()}
        # The stored array may be bound twice, and both names must then see the same memory.
        twice = [
            name
            for name in {"source", "ring"} & views.keys()
            if "storage" in views and views[name].ctypes.data == views["storage"].ctypes.data
        ]
        buffers |= {name: buffers["storage"] for name in twice}
        for name in set(compiled.buffers) - set(buffers):
            array, _, what = name.rpartition("_")
            view = views[array]
            buffers[name] = Buffer(
                {
                    "shape": np.array(view.shape, np.int32),
                    "strides": np.array(view.strides, np.int64) // view.itemsize,
                    "ndim": np.array([view.ndim], np.int32),
                }[what]
            )
        addresses = [buffers[name].address for name in compiled.buffers]
        threads, grid = options["threadgroup"][0], options["grid"]
        fault = runtime().emulator_run(
            compiled.library.entry,
            (ctypes.c_void_p * len(addresses))(*addresses),
            (ctypes.c_uint * 3)(grid[0] // threads, *grid[1:]),
            threads,
            ctypes.c_void_p(compiled.library.threadgroup_start()),
            ctypes.c_size_t(compiled.library.threadgroup_bytes()),
            next(_seeds),
        )
        assert fault is None, fault.decode()
        for name, buffer in buffers.items():
            if name not in twice:
                buffer.finish(name, may_change=name in _WRITTEN or name in outputs)


def install():
    """From now on target="metal" runs here. The automatic choice stays what it was."""
    available = kvcache.targets.available
    untested = kvcache.targets.untested
    best = next(filter(available, TARGETS))
    allocate = KernelTarget.allocate

    def allocating(*arguments):
        allocation = allocate(*arguments)
        _extents[raw_view(allocation.whole).ctypes.data] = allocation.whole.shape
        return allocation

    tracing.stop_fusing()
    selftest._DELAY_ROUNDS = 10  # A launch ends before the next begins, however late it is.
    mx.fast.metal_kernel, KernelTarget.allocate = Kernel, allocating
    KernelTarget.compile = staticmethod(tracing.compiled)
    kvcache.targets.available = lambda name: name == "metal" or available(name)
    kvcache.targets.untested = lambda name: untested(requested_target(name) or best)
