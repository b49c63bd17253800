import gc
import threading

import numpy as np
import optax
import pytest
import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops

import jaxops
from jaxops import errors, raw_ops, train
from jaxops.formats.records import write_records
from jaxops.kernels import registry

from oracle import agree, agree_eagerly, agree_like, built, imported, outcome, tf1
from pipelines import as_op, fetched, flat, raw, steps_of, wrapped

D, X, ops = tf.data.Dataset, tf.data.experimental, tf.raw_ops
SCALARS = {"output_types": [np.int64], "output_shapes": [[]]}


def test_iterators_and_their_handles():
    def build():
        first, second = (
            tf1.data.make_one_shot_iterator(D.range(2)),
            tf1.data.make_initializable_iterator(D.range(5, 9)),
        )
        handle, old = second._iterator_resource, ops.Iterator(shared_name="old", container="", **SCALARS)
        through = ops.IteratorFromStringHandle(string_handle=second.string_handle(), **SCALARS)
        optional = first.get_next_as_optional()
        return [
            second.get_next(),
            second.initializer,
            ops.IteratorGetNextSync(iterator=through, **SCALARS),
            tf1.data.Iterator.from_string_handle(second.string_handle(), tf.int64).get_next(),
            tf1.data.Iterator.from_string_handle(second.string_handle(), tf.int32).get_next(),
            ops.IteratorFromStringHandleV2(string_handle="none").op,
            ops.MakeIterator(dataset=D.range(3)._variant_tensor, iterator=old),
            ops.MakeIterator(dataset=D.range(3).batch(2)._variant_tensor, iterator=old),
            ops.IteratorGetNext(iterator=old, **SCALARS),
            [ops.IteratorGetDevice(resource=handle), ops.ExperimentalIteratorGetDevice(resource=handle)],
            *[[optional.has_value(), optional.get_value()]] * 3,
            optional.has_value(),
        ]

    agree(build)


def test_loop_over_a_dataset():
    @tf.function
    def total():
        found = tf.constant(0.0)
        for batch in D.from_tensor_slices([1.0, 2, 3]).batch(2):
            found += tf.reduce_sum(batch)
        for n in iter(D.range(4)):
            found += tf.cast(n, tf.float32)
        return found

    agree(lambda: [total()])


@pytest.mark.parametrize("op", ["AnonymousIterator", "AnonymousIteratorV2", "AnonymousIteratorV3"])
def test_anonymous_iterators(op):
    def run(api):
        made = [getattr(api, op)(**SCALARS) for _ in range(2)]
        handle, other = (each.handle if op.endswith("V2") else each for each in made)
        deleter = (made[0] if op.endswith("V2") else api.AnonymousIteratorV2(**SCALARS)).deleter
        source = api.RangeDataset(start=3, stop=5, step=1, **SCALARS)
        for _ in range(2):
            yield outcome(api.IteratorGetNext, iterator=handle, **SCALARS)
            yield outcome(api.MakeIterator, dataset=source, iterator=handle)
            yield outcome(api.IteratorGetNext, iterator=handle, **SCALARS)
            yield outcome(api.IteratorGetNext, iterator=other, **SCALARS)
            yield outcome(api.DeleteIterator, handle=handle, deleter=deleter)

    assert agree_eagerly(run)[5] == ("NotFoundError" if op == "AnonymousIterator" else [4])


def test_deleting_named_iterators():
    def build():
        single = tf1.data.make_initializable_iterator(D.range(5))
        dealer = multi_device_iterator_ops.MultiDeviceIterator(D.range(5), ["/cpu:0"])
        deleter = ops.AnonymousIteratorV2(**SCALARS).deleter
        deletions = [
            ops.DeleteIterator(handle=single._iterator_resource, deleter=deleter),
            ops.DeleteMultiDeviceIterator(
                multi_device_iterator=dealer._multi_device_iterator_resource, iterators=[], deleter=deleter
            ),
        ]
        return [
            *[single.initializer, single.get_next(), deletions[0], single.get_next()] * 2,
            *[dealer._incarnation_id, deletions[1]] * 2,
        ]

    assert isinstance(agree(build)[-1], errors.NotFoundError)


def shuffled_by(generator):
    return raw("ShuffleDatasetV2", D.range(6), buffer_size=6, seed_generator=generator.handle)


def test_the_first_seed_generator_reshuffles():
    def twice(generator):
        return steps_of(shuffled_by(generator).repeat(2).batch(6), 2)

    *_, (first,), (second,) = agree_like(
        lambda: twice(ops.AnonymousRandomSeedGenerator(seed=1, seed2=2)),
        lambda: twice(ops.AnonymousSeedGenerator(seed=1, seed2=2, reshuffle=True)),
        "Unknown input name: reshuffle",
    )
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize("op", ["DeleteSeedGenerator", "DeleteRandomSeedGenerator", "DeleteMemoryCache"])
def test_deleting_a_dummy(op):
    def build():
        handle = ops.DummyMemoryCache() if "Cache" in op else ops.DummySeedGenerator()
        deletion = getattr(ops, op)(handle=handle, deleter=ops.AnonymousMemoryCache().deleter)
        return [deletion, ops.DummyIterationCounter().op]

    agree(build)


@pytest.mark.parametrize("op", ["DeleteSeedGenerator", "DeleteRandomSeedGenerator", "DeleteMemoryCache"])
def test_a_dataset_outlives_its_deleted_resource(op):
    def build(deleting):
        if "Cache" in op:
            made = ops.AnonymousMemoryCache()
            dataset = raw("CacheDatasetV2", D.range(6), filename="", cache=made.handle)
        else:
            dataset = shuffled_by(made := ops.AnonymousSeedGenerator(seed=1, seed2=2, reshuffle=True))
        sizes, start, *rest = steps_of(dataset.repeat(2).batch(6), 3)
        with tf.control_dependencies([start]):
            return [sizes, getattr(ops, op)(**made._asdict()) if deleting else tf.no_op(), *rest]

    agree_like(lambda: build(True), lambda: build(False), "Cannot delete an unowned Resource")


def test_deleting_a_cache_frees_its_elements():
    source, cache = raw_ops.RangeDataset(start=0, stop=9, step=1, **SCALARS), raw_ops.AnonymousMemoryCache()
    cached = raw_ops.CacheDatasetV2(input_dataset=source, filename="", cache=cache.handle, **SCALARS)
    assert list(cached) == list(source) and cache.handle.elements
    raw_ops.DeleteMemoryCache(*cache)
    assert not cache.handle.elements


def test_multi_device_iterator():
    def build():
        iterator = multi_device_iterator_ops.MultiDeviceIterator(D.range(5), ["/cpu:0"] * 2)
        left, right = iterator.get_next()
        return [iterator.initializer, *[left, right] * 4]

    agree(build)


@pytest.mark.parametrize("op", ["AnonymousMultiDeviceIterator", "AnonymousMultiDeviceIteratorV3"])
def test_anonymous_multi_device_iterators(op):
    def run(api):
        made = getattr(api, op)(devices=["/cpu:0"] * 2, **SCALARS)
        handle = {"multi_device_iterator": made if op.endswith("V3") else made.handle}
        deleter = (api.AnonymousIteratorV2(**SCALARS) if op.endswith("V3") else made).deleter
        source = api.RangeDataset(start=0, stop=4, step=1, **SCALARS)

        def take(shard, number):
            where = {"shard_num": shard, "incarnation_id": number}
            return outcome(api.MultiDeviceIteratorGetNextFromShard, **where, **handle, **SCALARS)

        yield (number := api.MultiDeviceIteratorInit(dataset=source, max_buffer_size=2, **handle))
        yield from (take(1, number), take(0, number), take(0, 7))
        yield api.DeleteMultiDeviceIterator(iterators=[], deleter=deleter, **handle)
        yield from (take(shard, number) for shard in (0, 1, 0))

    assert agree_eagerly(run)[-3:] == [[2], [3], "OutOfRangeError"]


def test_the_experimental_map():
    def mapped():
        offset = tf.constant(10, tf.int64)
        return D.range(4).map(lambda n: (offset // (n - 2), tf.as_string(n)))

    agree_like(
        lambda: steps_of(as_op("ExperimentalMapDataset", mapped()), 5),
        lambda: steps_of(mapped(), 5),
        "No OpKernel was registered to support Op 'ExperimentalMapDataset'",
    )


def test_filtering_by_the_last_component():
    def marked():
        return D.range(5).map(lambda n: (n, tf.as_string(n), n % 2 > 0))

    def filtered():
        return marked().filter(lambda *parts: parts[-1]).map(lambda *parts: parts[:-1])

    def build():
        like = filtered()
        made = ops.FilterByLastComponentDataset(
            input_dataset=marked()._variant_tensor, **like._flat_structure
        )
        return steps_of(wrapped(made, like), 3)

    agree_like(
        build,
        lambda: steps_of(filtered(), 3),
        "No OpKernel was registered to support Op 'FilterByLastComponentDataset'",
    )


def test_every_attribute_is_read():
    kernels = [
        k for k in registry.all_kernels().values() if k.function.__module__.startswith("jaxops.kernels.data")
    ]
    assert len(kernels) >= 169
    assert not {kernel.op: kernel.unread_attrs() for kernel in kernels if kernel.unread_attrs()}


def _nested(n):
    return D.range(n).map(lambda m: m * 10 + n).shuffle(3, seed=1).repeat(2)


RESUMED = {
    "files": lambda path: (
        tf.data.TFRecordDataset([path] * 2, "GZIP").shuffle(4).repeat(2).batch(3).prefetch(2)
    ),
    "nested": lambda _: D.range(5).interleave(_nested, 2, 2, num_parallel_calls=2),
    "windows": lambda _: D.range(20).window(4, 2).shuffle(2).flat_map(lambda window: window.batch(3)),
    "groups": lambda _: D.range(30).group_by_window(lambda n: n % 3, lambda _, w: w.batch(2), window_size=4),
    "sparse": lambda _: D.range(20).map(lambda n: tf.sparse.from_dense([n, 0])).shuffle(5).cache(),
    "errors": lambda _: D.range(20).map(lambda n: 6 // (n % 5), 2).unique().ignore_errors().repeat(3),
    "state": lambda _: D.zip((D.random(1), D.range(9).scan(np.int64(0), lambda s, n: (s + n, s)))),
}


@pytest.mark.parametrize("name", RESUMED)
def test_position_through_a_checkpoint(tmp_path, name):
    write_records(path := str(tmp_path / "records"), [b"%d" % n for n in range(9)], compression="GZIP")
    with tf.Graph().as_default() as graph:
        iterator = tf1.data.make_initializable_iterator(RESUMED[name](path))
        parts = [part.name for part in flat(iterator.get_next())]
        saver = tf1.train.Saver([X.make_saveable_from_iterator(iterator)]).saver_def
    feeds = {saver.filename_tensor_name: str(tmp_path / "checkpoint")}

    def rest(session):
        found = []
        with pytest.raises(errors.OutOfRangeError):
            while True:
                found.append([np.asarray(part).tolist() for part in session.run(parts)])
        return found

    with jaxops.Session(imported(graph)) as first, jaxops.Session(imported(graph)) as second:
        first.run(iterator.initializer.name)
        for _ in range(5):
            first.run(parts)
        first.run(saver.save_tensor_name, feeds)
        second.run(iterator.initializer.name)
        second.run(saver.restore_op_name, feeds)
        wanted = rest(first)
        assert wanted and rest(second) == wanted


@pytest.mark.parametrize("name", ["nested", "groups", "state"])
def test_position_moves_to_another_iterator(name):
    def build():
        first, second = (tf1.data.make_initializable_iterator(RESUMED[name](None)) for _ in range(2))
        position = ops.SerializeIterator(resource_handle=first._iterator_resource)
        move = ops.DeserializeIterator(resource_handle=second._iterator_resource, serialized=position)
        left, right = flat(first.get_next()), flat(second.get_next())
        return [move, first.initializer, *[left] * 3, move, second.initializer, move, *[[left, right]] * 7]

    results = agree(build)
    np.testing.assert_equal(*results[8])


def test_position_of_another_pipeline_is_refused():
    source = raw_ops.RangeDataset(start=0, stop=5, step=1, **SCALARS)
    first, second = (raw_ops.AnonymousIteratorV3(**SCALARS) for _ in range(2))
    raw_ops.MakeIterator(dataset=source, iterator=first)
    raw_ops.MakeIterator(
        dataset=raw_ops.SkipDataset(input_dataset=source, count=2, **SCALARS), iterator=second
    )
    with pytest.raises(errors.FailedPreconditionError, match="another pipeline"):
        raw_ops.DeserializeIterator(
            resource_handle=second, serialized=raw_ops.SerializeIterator(resource_handle=first)
        )
    assert raw_ops.IteratorGetNext(iterator=second, **SCALARS) == [2]


def test_tensorflow_reads_our_dataset_graphs():
    def build():
        return (
            D.from_tensor_slices([["a"], ["b"]])
            .flat_map(lambda x: D.from_tensors(x + "!"))
            .shuffle(2, seed=1)
        )

    _, dataset = fetched(build)
    theirs = X.from_variant(
        ops.DatasetFromGraph(graph_def=raw_ops.DatasetToGraph(input_dataset=dataset).item()),
        build().element_spec,
    )
    assert sorted(x.item() for x in theirs.as_numpy_iterator()) == [b"a!", b"b!"]
    ours = raw_ops.DatasetFromGraph(graph_def=build()._as_serialized_graph().numpy())
    assert [x.item() for x in ours] == [x.item() for x in dataset]


def calling(dataset, **options):
    """A Python function in a map, under the token that the session is given."""
    return dataset.map(lambda n: ops.PyFunc(input=[n], token="f", Tout=[tf.int64])[0], **options)


def test_effects_happen_only_on_demand():
    calls = []
    _, dataset = fetched(
        lambda: calling(D.range(99)).map(lambda n: -n), py_funcs={"f": lambda n: calls.append(n) or n}
    )
    for count, _ in zip(range(1, 30), dataset):
        assert len(calls) == count


def test_parallel_map_overlaps_its_calls():
    together = threading.Barrier(3, timeout=10)
    functions = {"f": lambda n: n + 0 * together.wait()}
    _, dataset = fetched(lambda: calling(D.range(6), num_parallel_calls=3), py_funcs=functions)
    assert list(dataset) == list(range(6))


def _threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxops-data")]


@pytest.mark.parametrize("closing", [True, False])
def test_prefetch_runs_ahead_and_its_thread_ends(closing):
    calls, ahead, others = [], threading.Event(), set(_threads())

    def note(n):
        calls.append(n)
        if n == 3:
            ahead.set()
        return n

    session, dataset = fetched(lambda: calling(D.range(99)).prefetch(3), py_funcs={"f": note})
    elements = iter(dataset)
    assert next(elements) == 0 and ahead.wait(10)
    threads = set(_threads()) - others
    if closing:
        session.close()
    else:
        del elements
        gc.collect()
    for thread in threads:
        thread.join(1)
    assert not any(thread.is_alive() for thread in threads) and calls == [0, 1, 2, 3]


def test_reduce_may_write_variables_behind_a_prefetch():
    def build():
        total = tf1.Variable(0.0)
        source = D.range(4).map(lambda n: tf.nn.relu(tf.cast(n, tf.float32))).prefetch(1)
        return [total.initializer, source.reduce(0.0, lambda _, x: total.assign_add(x) + 0)]

    agree(build)


def test_trainer_takes_a_dataset():
    def model():
        x, weight = tf1.placeholder(tf.float32, [None, 1]), tf1.Variable([[0.0]])
        rows = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]
        batches = (
            D.from_tensor_slices(rows).map(lambda x: (x, 3 * x)).shuffle(8).repeat(30).batch(4).prefetch(1)
        )
        return x, x @ weight, weight.initializer, batches._variant_tensor

    graph, (x, y, initializer, batches) = built(model)
    with jaxops.Session(graph) as session:
        session.run(initializer)
        f = jaxops.convert(session, inputs=[x], outputs=[y])
        trainer = train.Trainer(
            f, lambda outputs, targets: ((outputs[0] - targets) ** 2).mean(), optax.sgd(0.3)
        )
        losses = trainer.fit(session.run(batches), progress=False)
    assert len(losses) == 60 and losses[-1] < 1e-4
