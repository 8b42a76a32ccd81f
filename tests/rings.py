"""Find, without a GPU, a race that Triton's prefetching can put into a loop on Hopper.

A tile that only the tensor cores read gets a buffer more than the prefetching fills. One with another reader does not,
so the next copy goes into the very buffer that this turn has used. Triton may still leave a product in flight on it.
"""

import re

NAME = r"%[\w.#]+"


def refilled_too_soon(ttgir):
    """The rings of shared memory into which a loop starts a copy that a product may be reading from."""
    ring_of, spare, in_flight, loops, found = {}, {}, [], [], []
    for line in ttgir.splitlines():
        result, _, operation = line.strip().rpartition(" = ") if " = t" not in line else line.strip().partition(" = ")
        operands = re.findall(NAME, operation.split(" : ")[0])
        depth = len(line) - len(line.lstrip())
        if loops and depth <= loops[-1]:
            loops.pop()
            in_flight = []
        if "scf.for " in line:
            loops.append(depth)
        elif ring := re.match(r"ttg.local_alloc\s+: \(\) -> !ttg.memdesc<(\d+)x", operation):
            ring_of[result], spare[result] = (result, len(loops)), int(ring[1])
        elif operation.startswith("ttg.memdesc_") and operands[0] in ring_of:
            ring_of[result] = ring_of[operands[0]]
        elif operation.startswith("ttng.warp_group_dot_wait"):
            pending = int(re.search(r"pendings = (\d+)", operation)[1])
            in_flight = in_flight[max(0, len(in_flight) - pending) :]
            results = (f"{result.partition(':')[0]}#{n}" for n in range(len(operands)))
            ring_of |= {new: ring_of[old] for new, old in zip(results, operands, strict=True) if old in ring_of}
        elif operation.startswith("ttng.warp_group_dot ") and "isAsync = true" in operation:
            in_flight.append({ring_of[name][0] for name in operands if name in ring_of})
        elif operation.startswith("ttg.async_copy_global_to_local") and operands[1] in ring_of:
            ring, outer_loops = ring_of[operands[1]]
            if len(loops) == outer_loops:  # it fills the ring before its loop
                spare[ring] -= 1
            elif not spare[ring] and any(ring in rings for rings in in_flight):
                found.append(ring)
    return found
