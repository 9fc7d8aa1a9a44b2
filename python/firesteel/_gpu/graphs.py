"""Captures and replays CUDA graphs. `crates/torch/src/host/graphs.rs` decides when."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Iterator
from typing import Any


class Pool:
    """CUDA graphs that share their memory, with the stream on which they are captured.

    Nothing but captures runs on that stream, so cuBLAS's workspace for it lies in the shared memory. Destroying any one
    graph may free that workspace, so the graphs are destroyed together, when the last goes out of use.
    """

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.graphs: list[Any] = []
        self.handle: Any = None
        self.has_failed = False


class StreamGraphs:
    """The CUDA graphs that are replayed on one stream. They share a memory pool, so hold `lock` while using one."""

    def __init__(self, api: Any, stream: Any) -> None:
        self.lock = threading.RLock()
        self._api, self._stream = api, stream
        self._pool: weakref.ref[Pool] | None = None

    def new_graph(self) -> Graph:
        pool = self._pool() if self._pool else None
        if pool is None or pool.has_failed:
            pool = Pool(self._api.Stream())
            self._pool = weakref.ref(pool)
        return Graph(self._api, self._stream, pool)


class Graph:
    def __init__(self, api: Any, stream: Any, pool: Pool) -> None:
        self._api, self._stream, self._pool, self._graph = api, stream, pool, api.CUDAGraph()
        pool.graphs.append(self._graph)

    def replay(self) -> None:
        self._graph.replay()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator's cache."""
        pool = self._pool
        # The start of a capture stores to the generator's state on the device, which replays read.
        pool.stream.wait_stream(self._stream)
        try:
            with _without_collection(), self._api.stream(pool.stream):
                self._graph.capture_begin(pool=pool.handle, capture_error_mode="thread_local")
                try:
                    yield
                finally:
                    self._graph.capture_end()
        except BaseException:
            pool.has_failed = True
            raise
        self._stream.wait_stream(pool.stream)
        pool.handle = self._graph.pool()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector could destroy a CUDA graph, which is forbidden during a capture."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
