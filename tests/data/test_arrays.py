import pickle
import tracemalloc

import numpy as np
import pytest

from quantkit.errors import DataError, OptionError

SHAPE = (None, 3, 5, 7)
X = np.random.default_rng(0).normal(size=(10, 3, 5, 7)).astype(np.float32)

LAYOUTS = {
    "plain": X,
    "float64": X.astype(np.float64),
    "big-endian": X.astype(">f4"),
    "fortran": np.asfortranarray(X),
    "nhwc": X.transpose(0, 2, 3, 1).copy(),
    "fortran nhwc": np.asfortranarray(X.transpose(0, 2, 3, 1)),
    "stack of batches": X.reshape(5, 2, 3, 5, 7),
    "fortran stack of batches": np.asfortranarray(X.reshape(5, 2, 3, 5, 7)),
}


def stored(form, array, folder):
    match form:
        case "memory":
            return array
        case "npy":
            np.save(folder / "a.npy", array)
        case "npz":
            np.savez(folder / "a.npz", array)
        case "compressed":
            np.savez_compressed(folder / "a.npz", x=array, ids=np.arange(3))
        case "folder":
            for start in range(0, len(array), 3):
                np.save(folder / f"{start}.npy", np.array(array[start : start + 3], order="A"))
            return folder
    return next(folder.iterdir())


@pytest.mark.parametrize("form", ["memory", "npy", "npz", "compressed", "folder"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_form_gives_the_same_samples(dataset, tmp_path, form, layout):
    samples = dataset(stored(form, LAYOUTS[layout], tmp_path), SHAPE)
    feeds = [batch.feed["x"] for batch in samples]
    assert samples.count == len(feeds) == 10
    assert all(x.dtype == np.float32 and x.flags.c_contiguous and x.flags.writeable for x in feeds)
    np.testing.assert_array_equal(np.concatenate(feeds), X)


@pytest.mark.parametrize(
    ("given", "shape", "expected"),
    [
        (X[0], SHAPE, X[:1]),
        (X[0].transpose(1, 2, 0), (1, 3, None, None), X[:1]),
        (X, (1, 5, 7, 3), X.transpose(0, 2, 3, 1)),
        (X[:, 0], (1, 1, 5, 7), X[:, :1]),
        (X[0, 0], (1, 5, 7, 1), X[:1, 0, :, :, None]),
        (X[:, :, 0], (None, 3, 7), X[:, :, 0]),
        (X, None, X),
    ],
)
def test_missing_axes_and_other_layouts(stacked, tmp_path, given, shape, expected):
    np.testing.assert_array_equal(stacked(given, shape), expected, strict=True)
    np.testing.assert_array_equal(stacked(stored("npy", np.asfortranarray(given), tmp_path), shape), expected)


@pytest.mark.parametrize("given", [X[:, :2], X.transpose(0, 1, 3, 2), X.ravel(), X[:, 0]])
def test_a_wrong_shape_is_shown_beside_the_right_one(dataset, given):
    with pytest.raises(DataError, match=r"has shape \[.*'x' of shape \[\?, 3, 5, 7\]"):
        dataset(given, SHAPE)


def test_iterables(stacked):
    def reusing_a_buffer():
        buffer = np.empty_like(X[0])
        for x in X:
            buffer[...] = x
            yield buffer

    for source in (list(X), iter(X), [X[:4], X[4:]], ({"x": x[None]} for x in X), reusing_a_buffer()):
        np.testing.assert_array_equal(stacked(source, (4, 3, 5, 7)), X)


def test_a_fixed_batch_is_filled_with_repeats(dataset):
    first, last = dataset(X, (8, 3, 5, 7))
    assert (first.count, last.count, last.names) == (8, 2, ("data[8]", "data[9]"))
    np.testing.assert_array_equal(last.feed["x"], X[[8, 9] * 4])
    assert last.real(np.zeros((8, 4))).shape == (2, 4)
    assert last.real(np.zeros((3, 4))).shape == (3, 4)


def test_samples_of_different_sizes_keep_them(dataset):
    samples = [np.ones((3, 4, 4)), np.ones((3, 4, 4)), np.ones((3, 6, 2))]
    assert [b.feed["x"].shape[2:] for b in dataset(samples, (1, 3, None, None))] == [(4, 4), (4, 4), (6, 2)]
    batches = dataset(samples, (8, 3, None, None))
    assert [(b.count, b.feed["x"].shape) for b in batches] == [(2, (8, 3, 4, 4)), (1, (8, 3, 6, 2))]


def test_a_cap_spreads_over_the_set(dataset, stacked):
    numbers = np.arange(100.0)[:, None]
    assert stacked(numbers, (1, 1), samples=4).ravel().tolist() == [0, 25, 50, 75]
    assert stacked(numbers, (2, 1), samples=3).ravel().tolist() == [0, 1, 50]
    assert stacked(iter(numbers), (1, 1), samples=3).ravel().tolist() == [0, 1, 2]
    sized = dict(enumerate(np.split(numbers, 50))).values()
    assert stacked(sized, (1, 1), samples=3).ravel().tolist() == [0, 33, 66]
    assert dataset(numbers, (1, 1), samples=500).count == 100


@pytest.mark.parametrize("total", [1, 2, 3, 12])
@pytest.mark.parametrize("batch", [1, 4])
def test_pickled_shards_give_the_batches_of_the_whole(dataset, tmp_path, monkeypatch, total, batch):
    monkeypatch.chdir(stored("folder", X, tmp_path))
    whole = dataset(".", (batch, 3, 5, 7), classes=10, labels=range(10), samples=9)
    shards = [pickle.dumps(whole.shard(index, total)) for index in range(total)]
    monkeypatch.chdir(tmp_path.parent)

    def described(batches):
        return [(b.names, b.labels.tolist(), b.feed["x"].tobytes()) for b in batches]

    assert described(b for shard in shards for b in pickle.loads(shard)) == described(whole)


def test_an_iterator_cannot_be_sharded(dataset):
    stream = dataset(iter(X), SHAPE)
    with pytest.raises(DataError, match="iterator"):
        stream.shard(0, 2)


def test_several_inputs(dataset, tmp_path):
    inputs = {
        "threshold": ((), "float32"),
        "x": (SHAPE, "float32"),
        "ids": ((None, 2), "int64"),
        "size": ((2,), "int64"),
        "boxes": ((None, 4), "float32"),
    }
    ids = np.arange(20, dtype=np.int32).reshape(10, 2)
    arrays = {"threshold": 0.5, "x": X, "ids": ids, "size": ids + 1, "boxes": np.zeros((0, 4))}
    np.savez(tmp_path / "a.npz", **arrays)
    for source in (arrays, tmp_path / "a.npz", [tuple(arrays.values())]):
        feed = list(dataset(source, inputs))[3].feed
        np.testing.assert_array_equal(feed["x"], X[3:4])
        np.testing.assert_array_equal(feed["ids"], np.array([[6, 7]], np.int64), strict=True)
        np.testing.assert_array_equal(feed["size"], np.array([7, 8], np.int64), strict=True)
        assert (feed["threshold"].shape, feed["threshold"], feed["boxes"].shape) == ((), 0.5, (0, 4))
    with pytest.raises(DataError, match="10 samples, but 9 for the input 'ids'"):
        dataset(arrays | {"ids": ids[:9]}, inputs)
    with pytest.raises(DataError, match="single array, but the model needs 'threshold', 'x'"):
        dataset(X, inputs)


def test_an_input_without_a_batch_axis_is_not_stacked(dataset):
    inputs = {"x": ((4, 3, 5, 7), "float32"), "gain": ((1,), "float32")}
    batches = list(dataset({"x": X[:6], "gain": [[1], [1], [1], [2], [2], [2]]}, inputs))
    assert [(b.count, b.feed["gain"].tolist()) for b in batches] == [(3, [1]), (3, [2])]


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16"])
def test_values_take_the_type_of_the_input(stacked, dtype):
    np.testing.assert_array_equal(stacked(np.eye(2) * 255, (1, 2), dtype), np.eye(2, dtype=dtype) * 255, strict=True)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.nan, "float32", "NaN"),
        (-np.inf, "float32", "Inf"),
        (1e300, "float32", "too large for float32"),
        (1e5, "float16", "too large for float16"),
        (0.5, "uint8", "cannot hold"),
        (-1, "uint8", "cannot hold"),
        (np.nan, "int64", "cannot hold"),
    ],
)
def test_a_value_that_cannot_be_used_names_the_sample_and_the_input(stacked, tmp_path, value, dtype, message):
    np.save(tmp_path / "a.npy", [[0, 0], [0, value]])
    with pytest.raises(DataError, match=rf"a\.npy\[1\], input 'x'.*{message}"):
        stacked(tmp_path, (1, 2), dtype)


def test_preprocessing_is_not_silently_skipped_or_repeated_for_float_arrays(dataset):
    with pytest.raises(OptionError, match="go to the model as they are"):
        dataset(X, SHAPE, preset="imagenet")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("form", ["npy", "npz"])
def test_pickles_are_never_loaded(dataset, tmp_path, form):
    with pytest.raises(DataError, match="pickled"):
        dataset(stored(form, np.array([Trap(tmp_path / "sprung")]), tmp_path), SHAPE)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("form", ["npy", "npz", "compressed"])
@pytest.mark.parametrize("kept", [0, 9, 60, 1000])
def test_a_truncated_file_is_named(stacked, tmp_path, form, kept):
    path = stored(form, X, tmp_path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=r"a\.np. is (cut short|damaged)"):
        stacked(path, SHAPE)


@pytest.mark.parametrize("source", [[], iter([]), X[:0]])
def test_no_samples_is_an_error(stacked, source):
    with pytest.raises(DataError, match="no samples"):
        stacked(source, SHAPE)


def test_an_oversized_sample_is_refused_before_it_is_read(stacked):
    with pytest.raises(DataError, match="past the limit"):
        stacked(np.broadcast_to(np.float32(0), (1, 3, 10**6, 10**6)), (1, 3, None, None))


@pytest.mark.parametrize("form", ["npy", "compressed"])
def test_a_stacked_file_is_streamed(dataset, tmp_path, form):
    array = np.zeros((200, 3, 64, 64), np.float32)
    path = stored(form, array, tmp_path)
    tracemalloc.start()
    try:
        assert sum(batch.count for batch in dataset(path, (1, 3, 64, 64))) == 200
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 10
    finally:
        tracemalloc.stop()
