"""Each product's descriptors of shared memory, built beside it. The values stay the same; `ptxas.py` applies this.

A product takes its descriptors from *uniform* registers, of which a warp has 63. The compilers build each descriptor
once, and before the loop if they can. Where that keeps too many alive, ptxas puts them in ordinary registers, and the
kernel spills. Under Triton 3.9 that made Hopper's backward kernels take two fifths longer.

So each group of products adds a zero to its addresses, which ptxas cannot tell from the last group's zero.
"""

import re
from collections import Counter
from typing import Any

CROWDED: set[str] = set()

ASSIGNED = re.compile(r"\b[a-z][\w.:]*\s+(\{[^{}]*\}|%\w+)(?:\|%\w+)?\s*,")
JOINED = re.compile(r"\n\s*(?:or\.b64|add\.s64)\s+(%rd\d+), (%rd\d+), (-?\d{10,19});")
WIDENED = re.compile(r"\n\s*cvt\.u64\.u32\s+(%rd\d+), (%r\d+);")
OFFSET = re.compile(r"\n\s*add\.s32\s+(%r\d+), (%r\d+), (\d+);")
PRODUCT_OR_FENCE = re.compile(r"(?<=\n)[ \t]*wgmma\.(mma_async|fence)[^;]*;")
REGISTERS = re.compile(r"\.reg \.b32\s+%r<\d+>;")
ZERO = " .reg .b32 %zero; mov.u32 %zero, %dynamic_smem_size; shr.u32 %zero, %zero, 24;"  # no card has 16 MiB
ANOTHER_ZERO = "\tmul.lo.u32 %zero, %zero, %zero;\n"


def crowded(kernel: Any) -> Any:
    """Marks a kernel that gains from this under Triton's older releases too."""
    CROWDED.add(kernel.fn.__name__)
    return kernel


def beside_their_products(ptx: str) -> str:
    """A descriptor is `constant + widened(address + offset)`: its fields share no bit, so an `or` is a sum too.

    Only registers that are assigned once are read again.
    """
    assigned = Counter(name for names in ASSIGNED.findall(ptx) for name in re.findall(r"%\w+", names))

    def definitions(pattern: re.Pattern[str]) -> dict[str, list[str]]:
        return {name: rest for name, *rest in pattern.findall(ptx) if assigned[name] == assigned[rest[0]] == 1}

    joined, widened, offsets = definitions(JOINED), definitions(WIDENED), definitions(OFFSET)

    def with_its_own(found: re.Match[str]) -> str:
        if found[1] == "fence":  # which opens a group
            return ANOTHER_ZERO + found[0]
        product, before = found[0].strip(), ""
        for n, descriptor in enumerate(re.findall(r"%rd\d+", product)):
            wide, constant = joined.get(descriptor, ("", "0"))
            if wide in widened:
                (lower,), (upper, more) = widened[wide], divmod(int(constant) % 2**64, 2**32)
                address, offset = offsets.get(lower, (lower, "0"))
                before += f".reg .b32 lower{n}; .reg .b64 whole{n}; add.u32 lower{n}, {address}, %zero; "
                before += f"add.u32 lower{n}, lower{n}, {int(offset) + more}; "
                before += f"mov.b64 whole{n}, {{lower{n}, {upper}}}; "
                product = re.sub(rf"{descriptor}\b", f"whole{n}", product, count=1)
        return f"{{ {before}{product} }}" if before else found[0]

    if "wgmma" not in ptx:
        return ptx
    return REGISTERS.sub(lambda found: found[0] + ZERO, PRODUCT_OR_FENCE.sub(with_its_own, ptx))
