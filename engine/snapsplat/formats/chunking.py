"""Process long arrays in cache-sized chunks on several threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

CHUNK_BYTES = 1 << 20
MAX_THREADS = 4  # memory bandwidth and the GIL limit any further speedup


def process_in_chunks(process_chunk: Callable[[slice], None], row_count: int, row_bytes: int) -> None:
    """Call `process_chunk` concurrently with slices of about CHUNK_BYTES that cover `range(row_count)`."""
    chunk_rows = max(1, CHUNK_BYTES // row_bytes)
    chunks = [slice(start, min(start + chunk_rows, row_count)) for start in range(0, row_count, chunk_rows)]
    thread_count = max(1, min(MAX_THREADS, os.cpu_count() or 1, len(chunks)))

    def process_partition(index: int) -> None:
        for chunk in chunks[len(chunks) * index // thread_count : len(chunks) * (index + 1) // thread_count]:
            process_chunk(chunk)

    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(process_partition, range(thread_count)))
