"""mx.compile for functions that launch emulated kernels, which cannot be part of a graph.

MLX traces the function as one in which each launch's inputs are further outputs, and its outputs
further inputs. A replay calls that trace once per launch, and fills in the results one by one.
So whatever the function's Python reads is frozen, as on a GPU.
"""

import ctypes
import threading
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map


class _Now(threading.local):
    launches = None
    results = ()


now = _Now()


def stop_fusing():
    """On a CPU, each fused kernel costs a second of the C++ compiler. Only C++ has this switch."""
    library, no_fuse = ctypes.CDLL(str(Path(mx.__file__).parent / "lib/libmlx.so")), 2
    library._ZN3mlx4core16set_compile_modeENS0_11CompileModeE(no_fuse)


def _zeros(options):
    return [*map(mx.zeros, options["output_shapes"], options["output_dtypes"])]


def note(kernel, inputs, options):
    now.launches.append((kernel, list(inputs), options))
    number = len(now.launches) - 1
    return list(now.results[number]) if now.results else _zeros(options)


def _leaves(tree):
    return [x for _, x in tree_flatten(tree)]


def compiled(function):
    scripts = {}

    def body(args, results):
        try:
            now.launches, now.results = [], results
            out = function(*args)
            launches = now.launches
        finally:
            now.launches, now.results = None, ()
        # The emulator knows tickets and storage by their identity, which MLX does not keep.
        places = {
            id(x): i for i, x in enumerate(_leaves([args, results])) if isinstance(x, mx.array)
        }
        traced = [out, [inputs for _, inputs, _ in launches]]
        scripts[_key(args)] = launches, [places.get(id(x)) for x in _leaves(traced)]
        return traced

    trace = mx.compile(body)

    def call(*args):
        if _key(args) not in scripts:
            trace(args, [])
        results = [_zeros(options) for *_, options in scripts[_key(args)][0]]

        def replay():
            traced, given = trace(args, results), _leaves([args, results])
            places = iter(scripts[_key(args)][1])
            return tree_map(lambda x: x if (i := next(places)) is None else given[i], traced)

        for number, (kernel, _, options) in enumerate(scripts[_key(args)][0]):
            results[number] = kernel(inputs=replay()[1][number], **options)
        return replay()[0]

    return call


def _key(args):
    return tuple((x.shape, x.dtype) if isinstance(x, mx.array) else x for x in _leaves(args))
