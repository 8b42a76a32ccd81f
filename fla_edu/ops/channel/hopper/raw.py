"""`common/activation.py` for a gate on every channel, in a third of its instructions.

That is exact to float32's digits. These gates are about to be rounded to float16, so five digits are enough.
"""

import triton.language as tl

from fla_edu.ops.channel.hopper.spans import minus
from fla_edu.ops.channel.levels import is_reset
from fla_edu.ops.channel.tables import UNIT
from fla_edu.ops.common.activation import Gate, quick_sigmoid, z_and_rate
from fla_edu.ops.common.gates import LOG2_E
from fla_edu.runtime.gluon import gl, jit


@jit
def quick_softplus(z: tl.tensor) -> tl.tensor:
    """The polynomial is a least-squares fit of `log(1 + e) / e` from 0 to 1, and within 1e-5 of it."""
    e = gl.exp2(gl.abs(z) * -LOG2_E)
    ratio = 0.99999 + e * (-0.499302 + e * (0.324756 + e * (-0.208827 + e * (0.099859 + e * -0.023334))))
    return gl.maximum(z, 0.0) + e * ratio


@jit
def quickly_activated(
    gate: Gate, given: tl.tensor, inside: tl.tensor, head: tl.tensor, keys: tl.tensor, WIDTH: gl.constexpr
) -> tl.tensor:
    if not gate.RAW:
        return given
    else:
        z, rate = z_and_rate(gate, given, head, keys, WIDTH)
        value = quick_softplus(z) * minus(rate) if gate.SOFTPLUS else quick_sigmoid(z * rate) * gate.BOUND
        return gl.where(inside, value, 0.0)


@jit
def raw_gradient(
    gate: Gate, rawT: tl.tensor, gT: tl.tensor, dgT: tl.tensor, inside: tl.tensor, head: tl.tensor, keys: tl.tensor,
    dparameters: tl.tensor, share: tl.tensor,
) -> tl.tensor:
    """As `activated_backward`, for transposed tiles. `gT` has the `stretched` gates."""
    WIDTH: gl.constexpr = rawT.shape[0]
    z, rate = z_and_rate(gate, rawT, head, keys[:, None], WIDTH)
    dgT = gl.where(inside & ~is_reset(gT), dgT, 0.0)
    if gate.SOFTPLUS:
        dz = dgT * (quick_sigmoid(z) * minus(rate))
        dA_log = gl.sum(dgT * gT.to(gl.float32), 1) / (LOG2_E * UNIT)
    else:
        e = gl.exp2(gl.abs(z) * (rate * -LOG2_E))
        root = gl.rsqrt(1 + e)
        dz = dgT * (e * (root * root) * (root * root) * (rate * gate.BOUND))
        dA_log = gl.sum(gl.where(e == 0, 0.0, dz * z), 1)  # `z` may be infinite
    if gate.A_log is not None:
        gl.store(dparameters + 2 * (share * WIDTH + keys), dA_log)
    if gate.dt_bias is not None:
        gl.store(dparameters + 2 * (share * WIDTH + keys) + 1, gl.sum(dz, 1))
    return dz
