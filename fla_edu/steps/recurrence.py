"""The decorator, and the call of the kernel that `lowering.py` has chosen."""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_edu import ops
from fla_edu.ops import variants
from fla_edu.ops.common import checks, interleaving, state_options
from fla_edu.ops.common.decoding import is_short
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import Backend
from fla_edu.runtime.batching import over_two_axes
from fla_edu.steps import explanation, loop, lowering
from fla_edu.steps.guards import NothingInPlace
from fla_edu.steps.operands import Parts, operands_of, sizes_of, without_padding
from fla_edu.steps.shortcut import Shortcut, are_as_given, outline_of, sources_of
from fla_edu.steps.symbols import State, StepError
from fla_edu.steps.tokens import Tokens, tokens_of

OWN_KEYWORDS = "initial_state", "output_final_state", "cu_seqlens", "cu_seqlens_cpu", "backend", "chunk_size"
OPTIONS = {*OWN_KEYWORDS, *state_options.NAMES}


class Call(NamedTuple):
    """Of an operator."""

    variant: variants.Variant
    operands: dict[str, Tensor]
    scale: float
    reading: tuple[bool, ...] = (True,)  # for each part, whether it has a query
    direct: Tensor | None = None  # the share of the output that is no read


class Recurrence:
    """An operator that is made from one token's step. `fla_edu.recurrence` makes one.

    Attributes:
        step: The function that was decorated.
        inputs: The names of its arguments, after the state.
    """

    def __init__(self, step: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(step).parameters.values())[1:]
        self.step, self.inputs = step, tuple(x.name for x in parameters)
        self.defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        if not parameters or any(x.kind not in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY) for x in parameters):
            raise TypeError("a step takes the state, and then inputs that each have a name, as in step(S, q, k, v)")
        if taken := [name for name in self.inputs if name in OPTIONS]:
            raise TypeError(f"the step has an input called {taken[0]}, which is an option of the call; rename it")
        self.__name__ = getattr(step, "__name__", type(step).__name__)
        self._shortcut: Shortcut | None = None
        functools.update_wrapper(self, step, updated=())
        del self.__dict__["__wrapped__"]  # or `inspect.signature` would offer the state as an argument

    def __reduce__(self) -> str:
        """It is pickled by name, as a function is."""
        return self.__dict__.get("__qualname__", self.__name__)

    def __call__(
        self, *inputs: Any, initial_state: Tensor | None = None, output_final_state: bool = False,
        cu_seqlens: Tensor | None = None, backend: Backend = "auto", **keywords: Any,
    ) -> Any:
        """Run the step over whole sequences, or for decoding over a few tokens.

        Args:
            *inputs: The step's, by position or by name. `[B, T, H, D]` for a vector, and `[B, T, H]` for a head's
                scalar. `[H]`, `[H, D]` and anything but a tensor are the same for every token.
            initial_state: `[N, H, K, V]`, one for each sequence. Zeros by default.
            output_final_state: Whether to return the states after the last token.
            cu_seqlens: `[N + 1]` offsets of sequences laid end to end in one row (`B = 1`).
            backend: `"auto"`, `"torch"` or `"triton"`.
            **keywords: `cu_seqlens_cpu`, and the options of every operator with a state.

        Returns:
            The output, in the dtype of the first vector, and the float32 final states or `None`.
        """
        transforms.refuse_tracing()
        options = {name: keywords.pop(name) for name in [*keywords] if name in OPTIONS}
        through = keywords.pop("_through", None)  # from `context_parallel`
        tokens = self._tokens(inputs, keywords)
        # The decoding form hands long calls on by itself, which takes a little time. But it would keep them all, to be
        # the same in any batch.
        is_plain = not (options or cu_seqlens is not None or torch.compiler.is_compiling())
        in_chunks = not is_short(tokens.like, None) if is_plain else options.get("batch_invariant")
        options |= dict(initial_state=initial_state, output_final_state=output_final_state, cu_seqlens=cu_seqlens)
        variant, operands, scale, reading, direct = self._lowered(tokens, options)

        operator = getattr(ops, variant.chunk if in_chunks else variant.decode)
        options = interleaving.options_for(len(reading), options, tokens.like)
        if direct is not None:
            checks.offsets(cu_seqlens, None, tokens.like)
            direct = without_padding(direct, options, len(reading))
        o, *states = (through(operator) if through else operator)(**operands, scale=scale, backend=backend, **options)
        if reading == (True,) and direct is None:
            return o.contiguous(), *states
        shares = interleaving.apart(o, len(reading))
        outputs = [x for x, reads in zip(shares, reading, strict=True) if reads] or [shares[0]]
        outputs += [] if direct is None else [direct]
        return sum(outputs[1:], outputs[0]).to(o.dtype).contiguous(), *states

    def naive(
        self, *inputs: Any, initial_state: Tensor | None = None, output_final_state: bool = True,
        cu_seqlens: Tensor | None = None, **keywords: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """The same step on a real state, a token at a time and in float64. It need not be linear."""
        tokens = self._tokens(inputs, keywords)
        offsets = checks.offsets(cu_seqlens, None if cu_seqlens is None else cu_seqlens.cpu(), tokens.like)
        if initial_state is not None:
            checks.floating("initial_state", initial_state)
        o, final = loop.run(self.step, tokens, initial_state, None if offsets is None else offsets.tolist())
        return o, final if checks.flag("output_final_state", output_final_state) else None

    def explain(self, *inputs: Any, **keywords: Any) -> None:
        """Print what the step does to the state, and the kernel that it gets for these inputs.

        Without any, each input stands in as one number, which is enough for a step that does not look at sizes.
        """
        if inputs or keywords:
            tokens = self._tokens(inputs, keywords)
            given = {name: x.new_ones(x.shape[2:]) for name, x in tokens.varying.items()} | tokens.fixed
            print(self._pointing(explanation.explain, self.step, given, tokens.like))
            return
        given = {name: torch.ones(1, 1) for name in self.inputs} | self.defaults
        try:
            print(self._pointing(explanation.explain, self.step, given, torch.ones(())))
        except (RuntimeError, IndexError) as error:
            raise TypeError(f"{self.__name__} needs its inputs' sizes; expected explain() to be given some") from error
        print("(if each gate and factor is a head's scalar; give explain() your inputs to be sure)")

    def _tokens(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Tokens:
        given = dict(zip(self.inputs, inputs, strict=False))
        wrong = [name for name in keywords if name not in self.inputs or name in given]
        given = self.defaults | given | keywords
        if wrong or len(inputs) > len(self.inputs) or len(given) < len(self.inputs):
            came = ", ".join([f"{len(inputs)} by position", *keywords])
            raise TypeError(f"{self.__name__}() was given {came}; expected {', '.join(self.inputs)}, each once")
        return tokens_of({name: given[name] for name in self.inputs})

    def _pointing(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Give a `StepError` the step's name, and the line that it came from."""
        if torch.compiler.is_compiling():
            return function(*arguments)
        try:
            return function(*arguments)
        except StepError as error:
            file = getattr(getattr(self.step, "__code__", None), "co_filename", None)
            lines = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            where = f", line {lines[-1].lineno}: `{lines[-1].line}`" if lines else ""
            error.args = (f"{self.__name__}{where}: {error}",)
            raise

    def _lowered(self, tokens: Tokens, options: dict[str, Any]) -> Call:
        """Run the step once, for all tokens."""
        found: list[Any] = []  # what is the same for every token, and no tensor
        remembers = not torch.compiler.is_compiling()
        shortcut = self._shortcut if remembers else None

        def one_token(x: dict[str, Tensor]) -> Parts:
            entering = State(tokens.like)
            with NothingInPlace():
                result = self.step(entering, **x, **tokens.fixed)
            outline = outline_of(result, entering, x, tokens.given) if remembers else None
            if shortcut is not None and outline == shortcut.outline:
                entering.family.clear()  # or that cycle would keep the inputs alive until a collection
                return []
            lowered = lowering.lower(result, entering)
            entering.family.clear()
            parts, scale = lowering.operands(lowered)
            direct = lowering.evaluate(lowered.direct)
            found.extend((lowered.variant, scale, outline, sources_of(parts[0], x) if outline else {}))
            parts.append({} if direct is None else {"o": direct})
            return [{name: t if t.ndim == 2 else t[None] for name, t in part.items()} for part in parts]

        results = self._pointing(over_two_axes, one_token, tokens.varying)
        if shortcut is not None and not results:
            operands = {name: tokens.given[source] for name, source in shortcut.sources.items()}
            return Call(variant=shortcut.variant, operands=operands, scale=shortcut.scale)
        (variant, scale, outline, sources), parts, direct = found, results[:-1], results[-1].get("o")
        operands = operands_of(variant, parts, tokens.like, sizes_of(self.__name__, parts, direct, options))
        if outline and len(parts) == 1 and direct is None and are_as_given(operands, sources, tokens.given):
            self._shortcut = Shortcut(outline=outline, variant=variant, sources=sources, scale=scale)
        reading = tuple("q" in part for part in parts)
        return Call(variant=variant, operands=operands, scale=scale, reading=reading, direct=direct)


def recurrence(step: Callable[..., Any]) -> Recurrence:
    """Make an operator, with its kernels and its backward, from one token's step.

    The step takes a state `S` and the token's inputs, and returns the new state and the output. It may do any PyTorch
    on the inputs, and three things with the state: `S.decay(g)`, `S.write(key, value)` and `S.read(key)`.
    """
    return Recurrence(step)
