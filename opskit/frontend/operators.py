"""The operator objects, which have a ufunc's signature, attributes and methods."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from opskit.backends.cpu import dense_keys
from opskit.backends.cuda.arrays import DeviceArray, is_on_device
from opskit.containers import adapter_for
from opskit.frontend import accumulate, at, methods, reduce
from opskit.frontend.arguments import REFUSALS, SEQUENCES, Args, Dtypes, Fallback, Keywords, unwrap
from opskit.frontend.calls import UfuncCall, plan_call, scalar_value
from opskit.frontend.fallback import fall_back, plan_once
from opskit.frontend.policy import is_small, size_limits
from opskit.frontend.reports import with_warnings_redirected
from opskit.internals.lazy import cached_property
from opskit.internals.numpy_internals import error_state
from opskit.kernels.record import record_of
from opskit.runtime.error_state import watches_underflow
from opskit.runtime.options import Options, current
from opskit.runtime.plan_cache import Key, key_of, plans, remember

MAX_NUMBERED = 2**19  # elements; a longer call gains too little to wait for `dense_keys` to compile


class Operator:
    """A ufunc's signature, attributes and answers, computed by the kernels in a record.

    `resolve` is as a ufunc's `resolve_dtypes`. `reference` takes the calls that no kernel does.
    """

    def __init__(
        self,
        name: str,
        arity: tuple[int, int | None],
        resolve: Callable[..., Dtypes],
        reference: Callable[..., Any],
        module: str = "opskit",
    ) -> None:
        self._record = record = record_of(name)
        self._resolve, self._reference, self._own_bits = resolve, reference, record.own_bits
        self._limits = size_limits(record)
        self._has_shortcuts = any(kernel.shortcuts for kernel in record.kernels.values())
        self.__name__ = self.__qualname__ = name
        self.__module__ = module
        self.nin = arity[0]
        if arity[1]:
            self.nout = arity[1]
        self._pickled: Callable[[], Any] = lambda: name
        # What other libraries are handed. They take an operator for NumPy's by its name alone.
        self._unmistakable = self
        # The shared cache would keep a user's operator alive, and with it the function's closure.
        self._plans = {} if record.variant else plans
        self._has_defaults = False
        self.types: list[str] = getattr(reference, "types", None) or list(record.kernels)
        self.ntypes, self.signature = len(self.types), None
        self.identity = getattr(reference, "identity", None)
        self.__doc__ = reference.__doc__
        self.__signature__ = getattr(reference, "__signature__", None)
        for hook in ("_resolve_dtypes_and_context", "_get_strided_loop"):  # experimental in NumPy
            setattr(self, hook, getattr(reference, hook, None))

    @cached_property
    def nout(self) -> int:
        """A user's function may call helpers that are defined after it."""
        return int(self._reference.nout)  # type: ignore[attr-defined]

    @property
    def is_pure(self) -> bool:
        """Whether equal calls surely give equal results and do nothing else.

        A user's operator may answer otherwise once `resolve_dtypes` has met new dtypes.
        """
        return getattr(self._reference, "is_pure", True)

    @property
    def nargs(self) -> int:
        return self.nin + self.nout

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if self._has_defaults and (form := self._with_defaults(args, keywords))[0] is not self:
            return form[0](*form[1], **form[2])
        options = current.get()
        number = dense_keys.number(args, keywords)
        alias = (self, options, watches_underflow(), number) if number else None
        call = self._plans.get(alias) or self._find_call(args, keywords, options, alias)
        if type(call) is UfuncCall:
            return call.run(args, keywords)
        if call is None:
            return self._call_on_objects(args, keywords, options)
        # `call_numpy`, whose frame would be a fifth of a tiny call.
        token = error_state.set(with_warnings_redirected(error_state.get()))
        try:
            return self._reference(*args, **keywords) if keywords else self._reference(*args)
        finally:
            error_state.reset(token)

    def _with_defaults(self, args: Args, keywords: Keywords) -> tuple["Operator", Args, Keywords]:
        """The same call, of an operator that has an operand for each argument and no others."""
        if not self._has_defaults:
            return self, args, keywords
        return self._reference.with_defaults(args, keywords)  # type: ignore[attr-defined]

    def _key(self, args: Args, keywords: Keywords, options: Options) -> Key | None:
        subject = (self, *map(scalar_value, args[1:2])) if self._has_shortcuts else self
        is_elastic = "order" not in keywords and options.engine != "cuda"
        return key_of(subject, options, args, keywords, is_elastic)

    def _find_call(
        self, args: Args, keywords: Keywords, options: Options, alias: Key | None
    ) -> UfuncCall | str | None:
        """Or why NumPy runs it, or None if an argument is not plain. `alias` will find it too."""
        if is_small(args, keywords, options, self._limits, self._own_bits):
            return remember(alias, "it is too small to gain", self._plans)
        if (key := self._key(args, keywords, options)) is None:
            return None
        call = self._plans.get(key) or plan_once(key, plan_call, self, args, keywords, options)
        has_value = self._has_shortcuts and any(type(x) is not np.ndarray for x in args[1:2])
        if key[-1] and key in self._plans and not has_value:  # of an exponent, which a number lacks
            remember(alias, call, self._plans)
            if type(call) is UfuncCall and call.plan.size < MAX_NUMBERED:
                dense_keys.start()
        return call

    def _call_on_objects(self, args: Args, keywords: Keywords, options: Options) -> Any:
        """Containers and overrides take a call over. Other objects are replaced by their arrays."""
        if args and is_on_device(args[0]):  # a repeated call has nothing else to look for
            own = [DeviceArray(x) if is_on_device(x) else x for x in (*args, *keywords.values())]
            named = dict(zip(keywords, own[len(args) :], strict=True)) if keywords else keywords
            given = tuple(own[: len(args)])
            if type(known := self._plans.get(self._key(given, named, options))) is UfuncCall:
                return known.run(given, named, (args, keywords))
        adapter = adapter_for(args)
        if adapter and len(args) == self.nin and keywords.keys() <= {"dtype", "casting"}:
            result = adapter.call(self, args, keywords)
            if result is not NotImplemented:
                return result
        try:
            plain = unwrap(self.nin, args, keywords)
        except (Fallback, *REFUSALS) as error:
            call: Any = error
        else:
            key = self._key(*plain, options)
            call = self._plans.get(key) or plan_once(key, plan_call, self, *plain, options)
            if type(call) is UfuncCall:
                return call.run(*plain, (args, keywords))
            # A list is not converted a second time.
            args = tuple(
                y if type(x) in SEQUENCES else x for x, y in zip(args, plain[0], strict=True)
            )
        try:
            return fall_back(self._reference, args, keywords, call)
        finally:
            del call  # an error's traceback holds this frame, and so would keep the arguments

    def reduce(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.reduce`. Float sums and products are taken in pairs, in a fixed order."""
        return reduce.reduce(self, args, keywords)

    def accumulate(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.accumulate`."""
        return accumulate.accumulate(self, args, keywords)

    def reduceat(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.reduceat`."""
        return methods.in_order(self, "reduceat", args, keywords)

    def outer(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.outer`."""
        try:
            operands = methods.outer_operands(self, args, keywords)
        except Fallback:
            operands = None
        if operands is None:
            return methods.in_order(self, "outer", args, keywords)
        return self(*operands, **keywords)

    def at(self, /, *args: Any, **keywords: Any) -> Any:
        """As `numpy.ufunc.at`."""
        return at.at(self, args, keywords)

    def resolve_dtypes(self, /, *args: Any, **keywords: Any) -> Dtypes:
        """As `numpy.ufunc.resolve_dtypes`."""
        return self._resolve(*args, **keywords)

    def __repr__(self) -> str:
        return f"<opskit ufunc {self.__name__!r}>"

    def __reduce__(self) -> Any:
        return self._pickled()


@cache
def operator_of(ufunc: np.ufunc) -> Operator:
    """opskit's operator for one of NumPy's elementwise ufuncs."""
    return Operator(ufunc.__name__, (ufunc.nin, ufunc.nout), ufunc.resolve_dtypes, ufunc)
