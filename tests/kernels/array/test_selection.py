import numpy as np

from oracle import bfloat16, floats, ints, row, strings, table

ODD = np.float32([np.nan, 1, -0.0, np.nan, 0, 1])

test_where = table(
    row("Where", input=ints(3, 4, high=2, dtype=bool)),
    row("Where", input=ODD),
    row("Where", input=np.complex64([0, 1j])),
    row("Where", input=True).fails(),
)

test_unique = table(
    row("Unique", x=ints(20)),
    row("Unique", x=ODD, out_idx=np.int64),
    row("Unique", x=floats(0)),
    row("Unique", x=ints(2, 2)).fails(),
    row("UniqueWithCounts", x=strings(["b", "a", "b", "b\0"])),
    row("UniqueWithCounts", x=ints(9, high=4, dtype=bfloat16)),
    row("UniqueV2", x=ints(2, 9, high=2), axis=[-1]),
    row("UniqueV2", x=ODD[:, None], axis=[0]),
    row("UniqueV2", x=floats(2, 0), axis=[0]),
    row("UniqueWithCountsV2", x=strings([["a"], ["b"], ["a"]]), axis=[0]),
    row("UniqueWithCountsV2", x=[True, True, False], axis=np.int32([])),
    row("ListDiff", x=ODD, y=np.float32([np.nan, 0])),
    row("ListDiff", x=strings(["a", "b", "a"]), y=strings(["b"]), out_idx=np.int64),
)

test_partition = table(
    row("DynamicPartition", data=floats(2, 3, 2), partitions=[[2, 0, 2], [0, 0, 3]], num_partitions=5),
    row("DynamicPartition", data=strings(["a", "b"]), partitions=1, num_partitions=2),
    row("DynamicPartition", data=floats(0), partitions=ints(0), num_partitions=2),
    row("DynamicPartition", data=floats(2), partitions=[0, 2], num_partitions=2).fails(),
    row("DynamicPartition", data=floats(2), partitions=[0], num_partitions=2).fails(),
)
