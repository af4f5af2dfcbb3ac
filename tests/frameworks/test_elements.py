"""Elements from JAX, TensorFlow and transformers."""

import numpy as np
import pytest

from pipestats.measure import NonFinite, PendingScan, count_nonfinite, scan_later
from tests.measure.helpers import CLEAN, INF, NAN, peak_mib, refusal, scan, size

FLOATS = ["float16", "bfloat16", "float32", "complex64"]
DIRTY = [[1.0, 1.0], [-INF, NAN]]


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def tf():
    return pytest.importorskip("tensorflow")


@pytest.mark.parametrize("dtype", FLOATS)
def test_jax_arrays(jax, dtype):
    x = jax.numpy.array(DIRTY, dtype).block_until_ready()
    assert size({"x": x}) == x.nbytes
    assert scan({"x": x}) == (1, 1, 0, "x[1, 0]")
    assert scan(x[0]) == CLEAN
    assert scan(x[1, 1]) == (1, 0, 0, "")


@pytest.mark.parametrize("dtype", FLOATS)
def test_jax_arrays_on_an_accelerator(jax, dtype, monkeypatch):
    monkeypatch.setattr("pipestats.measure.libraries.jax._on_host", lambda x: False)
    x = jax.numpy.array(DIRTY, dtype)
    assert scan(x[0]) == CLEAN
    pending = scan_later({"x": x})
    x.delete()
    assert isinstance(pending, PendingScan)
    assert pending.result() == NonFinite(1, 1, 0, "x[1, 0]", "inf")
    assert pending.ready()


def test_jax_keys_and_integers(jax):
    element = [jax.random.key(0), jax.numpy.arange(3)]
    assert (size(element), scan(element)) == (8 + 12, CLEAN)


def test_a_jax_array_can_still_be_donated(jax):
    x = (jax.numpy.ones(1000) * 2).block_until_ready()
    assert scan(x) == CLEAN
    jax.jit(lambda x: x + 1, donate_argnums=0)(x).block_until_ready()
    assert x.is_deleted()
    assert count_nonfinite(x).unscanned is not None


def test_a_jax_scan_passes_the_nan_debugger_and_transfer_guard(jax):
    x = jax.numpy.array(DIRTY).block_until_ready()
    with jax.debug_nans(), jax.transfer_guard("disallow"):
        assert scan(x) == (1, 1, 0, "[1, 0]")


def test_a_jax_tracer_is_left_alone(jax):
    def step(x):
        assert refusal(x) == count_nonfinite(x).unscanned
        return x

    assert not jax.make_jaxpr(step)(1.0).eqns


@pytest.mark.parametrize("dtype", FLOATS)
def test_tensorflow_tensors(tf, dtype):
    x = tf.cast(tf.constant(DIRTY), dtype)
    assert size({"x": x}) == x.numpy().nbytes
    assert scan({"x": x}) == (1, 1, 0, "x[1, 0]")
    assert scan(x[0]) == CLEAN
    assert scan(x[1, 1]) == (1, 0, 0, "")


def test_a_tf_data_element(tf):
    columns = {"text": ["é", "abc"], "id": [1, 2]}
    batch = next(iter(tf.data.Dataset.from_tensor_slices(columns).batch(2)))
    assert (size(batch), scan(batch)) == (5 + 8, CLEAN)
    assert size(batch["text"][1]) == 3
    assert size(batch, "arrow") > 13


def test_tensorflow_text_has_the_size_of_its_bytes(tf):
    assert [size(tf.constant(text)) for text in (b"", b"ab\0", "é")] == [0, 3, 2]
    assert size(tf.constant([[b"", b"ab\0"], [b"c", b"de"]])) == 6


def test_ragged_and_sparse_tensors(tf):
    ragged = tf.ragged.constant([[[1.0]], [[], [2.0, NAN]]])
    assert (size(ragged), scan(ragged)) == (12 + 8 * (3 + 4), (1, 0, 0, "[1, 1, 1]"))
    sparse = tf.SparseTensor([[0, 0], [2, 3]], [1.0, INF], [5, 5])
    assert (size(sparse), scan(sparse)) == (8 + 32, (0, 1, 0, "[2, 3]"))


def test_a_tensorflow_scan_makes_no_copy(tf):
    assert peak_mib(count_nonfinite, tf.zeros(10_000_000)) < 16


def test_tensorflow_graphs_and_datasets_are_left_alone(tf):
    @tf.function(autograph=False)
    def step(x):
        assert refusal(x) == count_nonfinite(x).unscanned
        return x

    assert step(tf.ones(1)) == 1
    for x in (tf.data.Dataset.range(3), iter(tf.data.Dataset.range(3)), tf.Variable(1.0)):
        assert refusal(x) == count_nonfinite(x).unscanned


def test_tensorflow_handles_have_no_size(tf):
    for x in (tf.Variable(1.0).handle, tf.data.experimental.to_variant(tf.data.Dataset.range(3))):
        with pytest.raises(TypeError, match="a handle to values"):
            size(x)
        assert refusal(x) == count_nonfinite(x).unscanned


def test_a_tf_example(tf):
    example = tf.train.Example()
    example.features.feature["w"].float_list.value.extend([1.0, NAN])
    assert size(example) == len(example.SerializeToString())
    assert scan(example) == (1, 0, 0, "features.feature.w.float_list.value[1]")


@pytest.mark.parametrize("return_tensors", [None, "np"])
def test_a_tokenizers_batch_encoding(return_tensors):
    tokenizers = pytest.importorskip("tokenizers")
    transformers = pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "a": 1}, "[PAD]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")

    batch = tokenizer(["a a a", "a"], padding=True, return_tensors=return_tensors)
    assert type(batch) is transformers.BatchEncoding
    assert (size(batch), scan(batch)) == (len(batch) * 2 * 3 * 8, CLEAN)
    assert size(batch, "arrow") == size(dict(batch), "arrow")
    batch["weights"] = np.array([1.0, NAN])
    assert scan(batch) == (1, 0, 0, "weights[1]")
