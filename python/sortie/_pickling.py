"""Copies callables for probing and for the ranks, lambdas and closures too."""

import io
import linecache
import marshal
import os
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any


def _load_code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    """cloudpickle drops the file's name, which a traceback needs, as it does a notebook's cell."""
    lines = [] if os.path.exists(code.co_filename) else linecache.getlines(code.co_filename)
    return _load_code, (marshal.dumps(code), lines)


def _is_importable(module: str) -> bool:
    top = module.partition(".")[0]
    return any(finder.find_spec(top, None) for finder in sys.meta_path)


def dumps(value: Any, functions: Iterable[Any] = ()) -> bytes:
    """`functions` go by value if a new process could not import them, as with some of pytest's."""
    import cloudpickle

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            is_code = isinstance(item, CodeType)
            return _reduce_code(item) if is_code else super().reducer_override(item)

    names = {getattr(function, "__module__", None) for function in functions}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [sys.modules[n] for n in names if n and n in sys.modules and not _is_importable(n)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        with io.BytesIO() as file:
            Pickler(file).dump(value)
            return file.getvalue()
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
