"""What `state_options.py` lets a caller ask for, done once for every family with a state."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fla_edu.ops.common import apart, pools
from fla_edu.ops.common.decoding import is_short
from fla_edu.ops.common.pools import Slots
from fla_edu.ops.common.sizes import empty_states, state_dtype
from fla_edu.ops.common.state_options import PLAIN, Asked, transposed
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import uses_kernels
from fla_edu.runtime.operator import Operator, needs_gradient

Recurrence = Callable[[Any, Any, str], tuple[Tensor, Any]]  # as an `Operator` is called
WITH_TOKENS = "q", "k", "v", "a", "b", "g", "beta"  # the inputs that may have a time axis
IN_ORDER = Slots(indices=None, accepted=None)


class Stateful:
    """An `operator` whose inputs have `initial` and `cu_seqlens`, and whose options have `want_final`.

    Args:
        on_a_pool: A kernel's step on the pool `x.initial`, as `(x, options, slots) -> o`.
        run: Is called in place of the operator.
        empty: Makes room for the final states of `x`, if they are not `[N, H, K, V]`.
    """

    def __init__(
        self, operator: Operator[Any, Any], *, on_a_pool: Callable[[Any, Any, Slots], Tensor],
        run: Recurrence | None = None,
        empty: Callable[[Any], Tensor] = lambda x: empty_states(x.q, x.v, x.cu_seqlens),
    ) -> None:
        self.operator, self.run, self.on_a_pool, self.empty = operator, run or operator, on_a_pool, empty
        arguments = operator.arguments.replace("Tensor? initial", "Tensor(a!) initial")
        self.pool_operation = torch.library.custom_op(
            f"fla_edu::{operator.name}_pool", self._flat_step, mutates_args=("initial",),
            schema=f"(Tensor? indices, Tensor? accepted, bool invariant, bool by_token, {arguments}) -> Tensor",
        )
        self.pool_operation.register_fake(lambda _0, _1, _2, _3, q, k, v, *_: v.new_empty(v.shape))

    def __call__(self, x: Any, options: Any, backend: str, asked: Asked, dtype: torch.dtype) -> Any:
        """The output in `dtype`, the final states, and the intermediate ones if they are asked for."""
        if asked is PLAIN and dtype == x.v.dtype:
            return self.run(x, options, backend)
        if (asked.every or asked.slots is not None) and needs_gradient(*x):
            option = "return_intermediate_states" if asked.every else "inplace_final_state"
            raise ValueError(f"an input requires a gradient, and {option} has none; expected torch.no_grad()")
        if asked.slots is not None:
            if x.initial is None:
                raise ValueError("inplace_final_state=True came without initial_state; expected the states to change")
            o, final = self._in_place(x, options, backend, asked, asked.slots), x.initial
        elif asked.invariant:
            o, final = self._invariant(x, options, backend, asked)
        else:
            o, final = self.run(x, options, backend)
        states = [final]
        if asked.every:
            run, tokens = self._on_other_tokens(x, options, backend, asked)
            states.append(apart.entering(run, tokens, x.initial, x.cu_seqlens, asked.every).to(dtype))
        return o.to(dtype), *([transposed(state) for state in states] if asked.v_first else states)

    def _on_other_tokens(self, x: Any, options: Any, backend: str, asked: Asked) -> tuple[pools.Run, list[Tensor]]:
        """The recurrence as a function of the inputs that have a time axis, and those inputs."""
        names = [name for name in WITH_TOKENS if getattr(getattr(x, name, None), "ndim", 0) > 1]
        options = options._replace(want_final=True)

        def run(tokens: Sequence[Any], initial: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Tensor, Any]:
            others = x._replace(initial=initial, cu_seqlens=cu_seqlens, **dict(zip(names, tokens, strict=True)))
            return self.run(others, options, backend)

        tokens = [getattr(x, name) for name in names]
        return functools.partial(apart.one_at_a_time, run) if asked.invariant else run, tokens

    def _invariant(self, x: Any, options: Any, backend: str, asked: Asked) -> tuple[Tensor, Any]:
        """The token loop's tiles are the same in any batch, so a decode step can still be one launch."""
        if asked.decoding and not needs_gradient(*x) and uses_kernels(backend, x.q.device, x.q.dtype):
            final = self.empty(x)
            final = final.zero_() if x.initial is None else final.copy_(x.initial)
            o = self._in_place(x._replace(initial=final), options, backend, asked, IN_ORDER)
        else:
            run, tokens = self._on_other_tokens(x, options, backend, asked)
            o, final = run(tokens, x.initial, x.cu_seqlens)
        return o, final if options.want_final else None

    def _in_place(self, x: Any, options: Any, backend: str, asked: Asked, slots: Slots) -> Tensor:
        if not transforms.intercepted((*x, *slots)):
            return self._step(x, options, backend, asked, slots)
        transforms.refuse_the_rest(x)
        return self.pool_operation(*slots, asked.invariant, asked.decoding, *x, *options, backend, False, 0)

    def _step(self, x: Any, options: Any, backend: str, asked: Asked, slots: Slots) -> Tensor:
        by_token = slots.drafts or (asked.decoding if asked.invariant else is_short(x.q, x.cu_seqlens))
        if by_token and uses_kernels(backend, x.q.device, x.q.dtype):
            return self.on_a_pool(x, options, slots)
        run, tokens = self._on_other_tokens(x, options, backend, asked)
        return pools.step(run, tokens, x.initial, slots, x.cu_seqlens, like=x.v, dtype=state_dtype(x.q))

    def _flat_step(self, indices: Any, accepted: Any, invariant: bool, decoding: bool, *flat: Any) -> Tensor:
        x, options, backend, _ = self.operator.records(flat)
        asked = Asked(invariant=invariant, decoding=decoding)
        return self._step(x, options, backend, asked, Slots(indices=indices, accepted=accepted))
