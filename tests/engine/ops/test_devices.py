import torch

from snapsplat.ops.devices import compute_in_chunks


def test_the_chunk_size_is_halved_until_a_chunk_fits_in_memory():
    values, chunk_sizes = torch.arange(23), []

    def compute_chunk(rows):
        chunk_sizes.append(len(values[rows]))
        if chunk_sizes[-1] > 5:
            raise torch.OutOfMemoryError
        return 2 * values[rows]

    assert torch.equal(compute_in_chunks(compute_chunk, 23, 1000), 2 * values)
    assert chunk_sizes == [23, 11, 5, 5, 5, 5, 3]
