import jax
import numpy as np
import pytest
import tensorflow as tf

from jaxops import errors, raw_ops

from oracle import agree, agree_eagerly, agree_like, assert_same, floats, strings

ops = tf.raw_ops


def versioned(suffix):
    return lambda name, **arguments: getattr(ops, name + suffix)(**arguments)


def exported(op, table, key, value):
    """In the order of the keys, since TensorFlow's order is its hash map's."""
    keys, values = op("LookupTableExport", table_handle=table, Tkeys=key, Tvalues=value)
    order = tf.argsort(keys)
    return [tf.gather(keys, order), tf.gather(values, order)]


@pytest.mark.parametrize("suffix", ["", "V2"])
def test_a_hash_table_is_initialised_once(suffix):
    def build():
        op = versioned(suffix)
        table = op("HashTable", key_dtype=tf.int64, value_dtype=tf.string)
        find = op("LookupTableFind", table_handle=table, keys=np.int64([[5, 1], [9, 7]]), default_value="?")
        size = op("LookupTableSize", table_handle=table)

        def fill(keys, values, how="InitializeTable"):
            return op(how, table_handle=table, keys=np.int64(keys), values=values)

        return [
            *(find, size, fill([5, 7], ["a\0", "b"]), find, size, exported(op, table, tf.int64, tf.string)),
            *(
                fill([1, 2], ["c", "d"], "LookupTableImport"),
                fill([1], ["c"]),
                fill([1], ["c"], "LookupTableInsert"),
                find,
            ),
        ]

    agree(build)


@pytest.mark.parametrize("suffix", ["", "V2"])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_mutable_table(suffix, shape):
    def build():
        op, types = versioned(suffix), {"key_dtype": tf.int64, "value_dtype": tf.float32}
        table = (
            op("MutableHashTableOfTensors", **types, value_shape=shape)
            if shape
            else op("MutableHashTable", **types)
        )
        keys, steps = np.int64([3, 4, 3]), []
        for how in "LookupTableInsert", "LookupTableImport":
            steps.append(op(how, table_handle=table, keys=keys, values=floats(3, *shape)))
            steps.append(
                op(
                    "LookupTableFind",
                    table_handle=table,
                    keys=np.int64([[4, 0, 3]]),
                    default_value=floats(*shape),
                )
            )
            keys = keys + 1
        if suffix:
            steps.append(ops.LookupTableRemoveV2(table_handle=table, keys=np.int64([5, 99])))
            steps.append(
                op(
                    "LookupTableFind",
                    table_handle=table,
                    keys=keys - 1,
                    default_value=floats(3, *shape, seed=1),
                )
            )

        return [*steps, exported(op, table, tf.int64, tf.float32), op("LookupTableSize", table_handle=table)]

    agree(build)


@pytest.mark.parametrize(
    "keys",
    [np.arange(-4, 40, 4), strings(list("abcdefghijk")), np.arange(22).reshape(11, 2) ** 5],
    ids=["int", "string", "vector"],
)
def test_a_dense_table_has_the_buckets_that_checkpoints_hold(keys):
    def build():
        table = ops.MutableDenseHashTableV2(
            empty_key=keys[0], deleted_key=keys[1], value_dtype=tf.float32, initial_num_buckets=4
        )
        export = ops.LookupTableExportV2(
            table_handle=table, Tkeys=tf.constant(keys).dtype, Tvalues=tf.float32
        )
        find = ops.LookupTableFindV2(table_handle=table, keys=keys[2:], default_value=-1.0)
        return [
            ops.LookupTableInsertV2(table_handle=table, keys=keys[2:5], values=floats(3)),
            list(export),
            ops.LookupTableInsertV2(table_handle=table, keys=keys[4:], values=floats(7)),
            ops.LookupTableRemoveV2(table_handle=table, keys=keys[5:7]),
            [*export, find],
            ops.LookupTableImportV2(table_handle=table, keys=export[0], values=export[1] + 1),
            [find, ops.LookupTableSizeV2(table_handle=table)],
            ops.LookupTableInsertV2(table_handle=table, keys=keys[:1], values=floats(1)),
        ]

    agree(build)


DENSE = {"empty_key": np.int64(0), "value_dtype": tf.int32, "initial_num_buckets": 4, "shared_name": "dense"}


def using_dense(suffix, table):
    op = versioned(suffix)
    return [
        op("LookupTableInsert", table_handle=table, keys=np.int64([4, 8, -1, 16]), values=[1, 2, 3, 4]),
        op("LookupTableInsert", table_handle=table, keys=np.int64([0]), values=[5]),
        op("LookupTableFind", table_handle=table, keys=np.int64([8, 3, -1]), default_value=-1),
        list(op("LookupTableExport", table_handle=table, Tkeys=tf.int64, Tvalues=tf.int32)),
    ]


def test_the_first_dense_table_needs_no_deleted_key():
    agree_like(
        lambda: using_dense("", ops.MutableDenseHashTable(**DENSE)),
        lambda: using_dense("V2", ops.MutableDenseHashTableV2(deleted_key=np.int64(-9), **DENSE)),
        "Unknown input name: deleted_key",
    )


def test_the_first_dense_table_opens_one_that_the_second_made():
    def build():
        made = ops.MutableDenseHashTableV2(deleted_key=np.int64(-9), **DENSE)
        fill = ops.LookupTableInsertV2(table_handle=made, keys=np.int64([3]), values=[7])
        return [fill, *using_dense("", ops.MutableDenseHashTable(**DENSE))]

    assert agree(build)[3].tolist() == [2, 7, 3]


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("AnonymousHashTable", {"key_dtype": np.int64}),
        ("AnonymousMutableHashTable", {"key_dtype": np.int64}),
        ("AnonymousMutableHashTableOfTensors", {"key_dtype": np.int64, "value_shape": [1]}),
        ("AnonymousMutableDenseHashTable", {"empty_key": np.int64(0), "deleted_key": np.int64(-1)}),
    ],
)
def test_each_anonymous_table_is_new(op, options):
    def sizes(module):
        first, second = (getattr(module, op)(value_dtype=np.float32, **options) for _ in range(2))
        fill = module.InitializeTableV2 if op == "AnonymousHashTable" else module.LookupTableInsertV2
        fill(table_handle=first, keys=np.int64([1, 2]), values=floats(2, *options.get("value_shape", ())))
        return [module.LookupTableSizeV2(table_handle=table) for table in (first, second)]

    assert agree_eagerly(sizes) == [2, 0]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"a\nb\n", {}),
        (b"a\r\nb", {"offset": 5}),
        (b'\xef\xbb\xbfa\n"b"\n', {}),
        (b"a\n\nb\n", {}),
        (b"a\r\r\n\rb\nb\r", {}),
        (b"a\n\r", {}),
        (b"a\nb\n\n", {"vocab_size": 2}),
        (b"a\n", {"vocab_size": 2}),
        (b"a\na\n", {}),
        (b"", {}),
        (b"7,a\r\n 8 ,b\r\n", {"key_index": 1, "value_index": 0, "delimiter": ",", "offset": 5}),
        (b"a\t1\nb\n", {"key_index": 0, "value_index": 1}),
        (b"a\tone\n", {"key_index": 0, "value_index": 1}),
        (None, {}),
    ],
)
def test_vocabulary_files(tmp_path, content, options):
    if content is not None:
        (tmp_path / "words").write_bytes(content)

    def build():
        steps = []
        for op in map(versioned, ["", "V2"]):
            table = op("HashTable", key_dtype=tf.string, value_dtype=tf.int64)
            columns = {"key_index": -2, "value_index": -1, **options}
            fill = op(
                "InitializeTableFromTextFile", table_handle=table, filename=str(tmp_path / "words"), **columns
            )
            keys = ["a", "b", '"b"', "\ufeffa"]
            steps += [fill, op("LookupTableFind", table_handle=table, keys=keys, default_value=np.int64(-1))]
        return steps

    agree(build)


def test_a_failed_initialisation_leaves_the_table_empty():
    table = raw_ops.AnonymousHashTable(key_dtype=np.int32, value_dtype=np.int32)
    with pytest.raises(errors.FailedPreconditionError, match="the key 1 has two values"):
        raw_ops.InitializeTableV2(table_handle=table, keys=[1, 1], values=[2, 3])
    assert raw_ops.LookupTableSizeV2(table_handle=table) == 0


def test_a_constant_table_of_integers_is_a_jax_function():
    table = raw_ops.AnonymousHashTable(key_dtype=np.int64, value_dtype=np.float32)
    assert table.on_device() is None
    raw_ops.InitializeTableV2(table_handle=table, keys=np.int64([9, -2, 2**32 + 4]), values=[1.0, 2.0, 3.0])
    find = jax.jit(table.on_device())
    assert_same(find(np.int32([[-2, 4], [9, 10]]), np.float32(-1)), np.float32([[2, -1], [1, -1]]))
    with jax.enable_x64(True):
        assert_same(find(np.int64([2**32 + 4, -5]), np.float32(0)), np.float32([3, 0]))
    assert raw_ops.AnonymousMutableHashTable(key_dtype=np.int64, value_dtype=np.float32).on_device() is None
