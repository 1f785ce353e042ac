"""Times a pickled call in a process of its own, where the first run imports and compiles."""

import pickle
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import jaxcam


class Call(NamedTuple):
    function: str
    arguments: tuple
    options: dict[str, Any]


def _time_call(call: Call) -> float:
    start = time.perf_counter()
    result = getattr(jaxcam, call.function)(*call.arguments, **call.options)
    sys.modules["jax"].block_until_ready(result)
    return time.perf_counter() - start


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:3])
    call = pickle.loads(source.read_bytes())
    target.write_text(" ".join(str(_time_call(call)) for _ in range(int(sys.argv[3]))))
