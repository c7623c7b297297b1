"""Keeps a part of the weights in the L2 cache when they do not all fit.

A model reads its weights in a cycle, so a cache that evicts the oldest line never hits. Marking most of them "evict
first" leaves the rest in place from step to step. Triton drops that hint from pipelined loads, so it is added to the
compiled PTX here. It changes speed only, and PTX of a form that is not recognised runs as it is.
"""

import functools
import hashlib
import re

import triton
import triton.language as tl
from triton.runtime.cache import get_cache_manager

PARTS = tl.constexpr(8)
# Measured on an H100: the share of the cache that weights can fill unaided, and the share that the hint can hold.
_FITS, _KEPT = 0.7, 0.42


def parts_kept(weight_bytes: int, cache_bytes: int) -> int:
    """How many of every `PARTS` column tiles to keep."""
    if weight_bytes <= _FITS * cache_bytes:
        return PARTS.value
    return int(PARTS.value * _KEPT * cache_bytes / weight_bytes)


@triton.jit
def declare_weight_policy(kept: tl.tensor) -> None:
    """Declare the PTX register `weight_policy`, which says whether this tile's weights are to stay in the cache."""
    asm: tl.constexpr = """
        .reg .b64 weight_policy;
        .reg .pred weight_kept;
        setp.ne.s32 weight_kept, $1, 0;
        createpolicy.fractional.L2::evict_first.b64 weight_policy;
        @weight_kept createpolicy.fractional.L2::evict_normal.b64 weight_policy;
        mov.b32 $0, 0;
    """
    keep = (tl.program_id(1) % PARTS < kept).to(tl.int32)
    tl.inline_asm_elementwise(asm, "=r,r", [keep], tl.int32, is_pure=False, pack=1)


@functools.cache
def with_weight_policy(ptx: str) -> str | None:
    """The path of a copy of `ptx` whose loads through its first parameter, a descriptor, follow the declared policy."""
    # The parameter's address is moved to a register, widened in some Triton releases, and made generic.
    descriptor = r"\w+_param_0"
    for instruction in (r"mov\.b(?:32|64)", r"cvt\.u64\.u32", r"cvta\.param\.u64"):
        if found := re.search(rf"{instruction}\s+(%\w+), {descriptor};", ptx):
            descriptor = found[1]
    load = rf"(cp\.async\.bulk\.tensor\S+complete_tx::bytes)( \[%\w+\], \[{descriptor}, .*\]);"
    hinted, count = re.subn(load, r"\1.L2::cache_hint\2, weight_policy;", ptx)
    if not count:
        return None
    return get_cache_manager(hashlib.sha256(hinted.encode()).hexdigest()).put(hinted, "hinted.ptx", binary=False)
