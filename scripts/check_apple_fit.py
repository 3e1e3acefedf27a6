"""Hold attention's variants to an Apple GPU's registers and threadgroup memory. Needs clang.

Every head size, format and number of columns is run through the choice of tiling. Those that get
the same tiling and the same kinds of side are one class, and its widest member is compiled.
"""

import argparse
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from emulator import proxy, sparse_variants
from emulator.attention_variants import Variant

from kvcache.spec.formats import Format
from kvcache.targets.tiling import tiling_for
from kvcache.targets.tuning import candidates

_DIMS = range(16, 577, 16)
_SHAPES = [(dim, dim, False) for dim in _DIMS] + [(dim, 64, True) for dim in _DIMS]
_SHAPES += [(192, 128, False), (576, 64, False), (64, 576, False), (576, 576, True)]


def classes(thorough: bool) -> list[Variant]:
    bits = [(None, None), (8, 8), (4, 4), (8, 4), (4, None), (None, 8)]
    dtypes, tunings = [mx.bfloat16, mx.float32, mx.float16], candidates("metal")
    if not thorough:
        bits, dtypes, tunings = bits[:3], dtypes[:1], tunings[:1]
    found: dict[object, Variant] = {}
    for (*dims, latent), pair, dtype, columns, tuning in itertools.product(
        sorted(_SHAPES), bits, dtypes, (8, 16, 20, 24, 32), tunings
    ):
        record_format = Format(dtype, *dims, *pair)
        tiling = tiling_for(tuning, record_format, latent, columns, False, False)
        key = (tiling if thorough else (tiling.columns, tiling.team)), latent, pair, dtype
        found[key] = Variant(record_format, columns, latent=latent, tuning=tuning)
    # What only changes the code around the loop takes turns.
    options = itertools.cycle(itertools.product([True, False], [True, False], [9000, 1]))
    return [
        variant._replace(paged=paged, extras=extras, history=history)
        for variant, (paged, extras, history) in zip(found.values(), options, strict=False)
    ]


def sparse_sources(variants: list[Variant]) -> dict[str, str]:
    """Attention to lists in each class of the others, and the scoring of an index."""
    found = {
        f"{variant}-lists": sparse_variants.chosen(variant.format, variant.heads, 4, variant.latent)
        for variant in variants
    }
    for shape in itertools.product((128, 256), (4, 8, 16, 32, 64), (True, False), (1, 64)):
        found["index {} x {}, summed {}, {} queries".format(*shape)] = sparse_variants.choosing(
            *shape
        )
    return {name: sources[0] for name, sources in found.items() if sources}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thorough", action="store_true", help="all dtypes, mixes and tunings")
    parser.add_argument("--sparse", action="store_true", help="the kernels of sparse layers")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only each N-th class")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    variants, misfits = classes(args.thorough), 0
    if args.sparse:
        named = list(sparse_sources(variants).items())[:: args.every]
    else:
        named = [(str(variant), variant.sources()[0]) for variant in variants[:: args.every]]
    with ThreadPoolExecutor(args.jobs) as threads:
        sources = [source for _, source in named]
        costs = tqdm(threads.map(proxy.cost_of, sources), total=len(sources), disable=None)
        for (name, _), cost in zip(named, costs, strict=True):
            misfits += not cost.fits
            tqdm.write(f"{'ok  ' if cost.fits else 'FAIL'} {name:70} {cost}")
    print(f"{len(named) - misfits} of {len(named)} variants fit.")
    sys.exit(bool(misfits))


if __name__ == "__main__":
    main()
