"""tf.data is one stage. It runs in a process of its own, since Keras has one back end."""

SCRIPT = """
    import os
    import time

    os.environ["KERAS_BACKEND"] = "tensorflow"
    import pipestats as ps

    def slow(x):
        time.sleep(0.02)
        return x

    def check_advice(report, tag):
        advice = " ".join(report.advice)
        assert report.bottleneck == tag and "native code and threads" in advice, str(report)
        assert "prefetch" not in advice and "workers" not in advice, advice

    with ps.auto() as stats:
        import tensorflow as tf

        data = tf.data.Dataset.range(10).map(lambda x: tf.numpy_function(slow, [x], tf.int64))
        data = data.prefetch(2)
        assert [int(x) for x in data] == list(data.as_numpy_iterator()) == list(range(10))
    assert {tag: stage.elements for tag, stage in stats.snapshot().items()} == {"tf.data": 20}
    assert not stats.snapshot()["tf.data"].errors
    check_advice(ps.report(aggregator=stats), "tf.data")

    own = ps.InMemoryAggregator()
    list(ps.watch(data, "train", aggregator=own))
    check_advice(ps.report(aggregator=own), "train")

    with ps.auto() as stats:
        import keras

        numbers = tf.data.Dataset.range(5)

        @tf.function
        def total(iterator):
            result = next(iterator) + iterator.get_next()
            for x in numbers:
                result += x
            return result

        assert int(total(iter(numbers))) == 11
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            iterator = tf.compat.v1.data.make_one_shot_iterator(tf.data.Dataset.range(3, 5))
            assert session.run(iterator.get_next()) == 3
        pairs = tf.data.Dataset.from_tensor_slices(([[1.0]] * 8, [[2.0]] * 8)).batch(4)
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        losses = model.fit(pairs, epochs=2, verbose=0, shuffle=False).history["loss"]
        assert losses[1] < losses[0]
        assert not stats.snapshot()  # Nothing counts a graph's tracing as an element.

        iterator = iter(numbers)
        next(iterator)
        saved = tf.train.Checkpoint(iterator=iterator).write("state")
        assert int(next(iterator)) == 1
        tf.train.Checkpoint(iterator=iterator).read(saved)
        assert int(next(iterator)) == 1

    with ps.auto(check=True) as stats:
        list(tf.data.Dataset.from_tensor_slices(tf.ones((1000, 8))).batch(16).repeat().take(90))
    assert len(stats.snapshot()["tf.data"].fields[""].shapes) == 2
    assert not ps.report(stats).problems
    print("done")
    """


def test_tf_data_is_one_stage_and_graphs_run_as_before(script):
    assert script(SCRIPT).stdout == "done\n"
