"""What arrives is what was sent."""

import collections
import pickle
import random

import numpy as np
import pytest
import tensor_rpc as rpc
import torch
from harness import echo, group, identity

LINKS = pytest.mark.parametrize("link", ["shm", "tcp"])
Box = collections.namedtuple("Box", "contents")


class Tagged(torch.Tensor):
    pass


def same(a, b):
    """Equal, and of the same types throughout."""
    return pickle.dumps(unshared(a)) == pickle.dumps(unshared(b))


def unshared(value):
    if isinstance(value, dict):
        return repr([(unshared(key), unshared(item)) for key, item in value.items()])
    if isinstance(value, list | tuple):
        return repr((type(value), [unshared(item) for item in value]))
    return repr(value)


def draw(rng, depth=0):
    leaves = [
        lambda: None,
        lambda: rng.random() < 0.5,
        lambda: rng.choice([-1, 1]) * (1 << rng.randrange(70)) + rng.randrange(-1, 2),
        lambda: rng.choice([0.0, -0.0, float("inf"), float("nan"), rng.random()]),
        lambda: rng.choice(["", "é", "\ud800", "x"]) * rng.choice([1, 31, 32, 300, 70_000]),
        lambda: rng.randbytes(rng.choice([0, 3, 256, 16_383, 16_384])),
        lambda: complex(1, rng.random()),
    ]
    items = lambda: [draw(rng, depth + 1) for _ in range(rng.choice([0, 1, 3, 17 >> depth]))]  # noqa: E731
    containers = [
        items,
        lambda: tuple(items()),
        lambda: {(index, "key"): item for index, item in enumerate(items())},
    ]
    weights = [4, 4, 4, 4, 4, 4, 0.2] + [12 if depth < 3 else 0] * 3
    return rng.choices(leaves + containers, weights)[0]()


@group()
def test_random_plain_data_keeps_its_values_and_types():
    rng = random.Random(6)
    for _ in range(300):
        value = draw(rng)
        assert same(echo(value), value)


@group()
def test_an_object_that_comes_twice_arrives_as_one():
    for one in [1], {"a": 1}, torch.ones(2), np.ones(2), Box([1]), rpc.RRef(1):
        a, b, (c,) = echo([one, one, (one,)])
        assert a is b is c
    cycle = []
    cycle.append(cycle)
    back = echo(cycle)
    assert back[0] is back


@group()
def test_deep_and_repetitive_data_cost_what_a_pickle_would():
    deep = 0
    for _ in range(200):
        deep = [deep]
    assert echo(deep) == deep
    doubling = (0,)
    for _ in range(60):
        doubling = doubling, doubling
    back = echo(doubling)
    assert back[0] is back[1]


@group()
def test_every_dtype_arrives_with_its_bits():
    dtypes = {it for it in vars(torch).values() if isinstance(it, torch.dtype)}
    unquantized = [dtype for dtype in dtypes if not str(dtype).startswith("torch.q")]
    assert len(unquantized) > 35
    for dtype in unquantized:
        for count in 0, 1, 5, 5000:
            bits = torch.randint(2, (count * dtype.itemsize,), dtype=torch.uint8)
            sent = bits.view(dtype) if count else torch.empty(0, dtype=dtype)
            for back in echo(sent), echo(Box(sent)).contents:
                assert (back.dtype, back.shape) == (dtype, (count,))
                assert count == 0 or torch.equal(back.view(torch.uint8), bits), dtype


@LINKS
@group()
def test_random_views_keep_their_values(link):
    rng = random.Random(7)
    for _ in range(150):
        base = torch.rand([rng.choice([1, 2, 7, 40]) for _ in range(rng.randrange(4))])
        views = []
        for _ in range(rng.randrange(1, 4)):
            view = base.permute(rng.sample(range(base.dim()), base.dim()))
            view = view[
                tuple(slice(rng.randrange(2), None, rng.choice([1, 3])) for _ in view.shape)
            ]
            views.append(view.expand(2, *view.shape) if rng.random() < 0.2 else view)
        for back, view in zip(echo(views), views, strict=True):
            assert torch.equal(back, view)
    assert rpc._get_current_rpc_agent().get_link("w1") == link


@group()
def test_views_of_one_storage_still_share_it_and_bring_nothing_else():
    base = torch.arange(1.0, 101.0)
    head, tail = echo((base[:60], base[40:]))
    head[50] = -1
    assert tail[10] == -1 and base[50] == 51
    odd = echo(base[1::2])
    assert odd.stride() == (2,)
    whole = torch.empty(0).set_(odd.untyped_storage())
    assert set(whole.tolist()) == {0, *base[1::2].tolist()}


def bytes_that_came(views):
    storages = [view.untyped_storage() for view in views]
    return sum({it.data_ptr(): it.nbytes() for it in storages}.values())


@LINKS
@group()
def test_what_is_sent_follows_the_view_and_not_its_storage(link):
    base = torch.rand(1000, 1000)
    for views, share in (
        ([base[500:510]], 0.01),
        ([base[:, 500:510]], 0.01),
        ([base[200:800]], 0.6),
        ([base.T], 1),
        ([base[:400], base[200:600]], 0.6),
    ):
        assert rpc.rpc_sync("w1", bytes_that_came, (views,)) == round(share * base.nbytes)
        for back, view in zip(echo(views), views, strict=True):
            assert torch.equal(back, view)


@pytest.mark.filterwarnings("ignore::UserWarning")
@group()
def test_special_tensors_keep_their_values():
    dense = torch.tensor([[0, 1.0], [2, 0]])
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    misaligned = torch.frombuffer(bytearray(range(17)), dtype=torch.float32, offset=1)
    for sent in (
        dense.to_sparse(),
        torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)),
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((1, 1)),
        numbers.conj(),
        numbers.conj().imag,
        misaligned,
        torch.tensor(3),
        torch.empty(0, 3),
    ):
        back = echo(sent)
        assert (back.layout, back.dtype) == (sent.layout, sent.dtype)
        assert torch.equal(back.to_dense(), sent.to_dense())
        assert not sent.is_sparse or back.is_coalesced() == sent.is_coalesced()
    quantized = torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)
    assert torch.equal(echo(quantized).dequantize(), dense)
    assert echo(torch.empty(3, device="meta")).is_meta
    assert type(echo(dense.as_subclass(Tagged))) is Tagged
    assert echo(torch.nested.nested_tensor([dense, dense[:1]]))[1].shape == (1, 2)


@group()
def test_requires_grad_survives_and_makes_a_leaf():
    x = torch.ones(2, requires_grad=True)
    for sent in x, x * 2, (x * 2).to_sparse(), torch.nn.Parameter(x):
        back = echo(sent)
        assert back.requires_grad and back.is_leaf and type(back) is type(sent)


@group()
def test_arrays_arrive_equal_and_writable():
    grid = np.arange(6000, dtype=np.float32).reshape(60, 100)
    records = np.zeros(2000, dtype=[("a", "<i4"), ("b", "<f8")])
    for sent in (
        grid,
        grid.T,
        grid[::2, 1::3],
        grid.astype(">f4"),
        np.frombuffer(bytes(8000)),
        np.frombuffer(bytes(8000), "datetime64[s]"),
        np.array(5),
        np.empty((0, 3)),
        np.array([True, False]),
        np.arange(3).astype("datetime64[s]"),
        np.array(["a", None], dtype=object),
        records,
    ):
        for back in echo(sent), echo(Box([torch.ones(1), sent, grid])).contents[1]:
            assert type(back) is np.ndarray and back.flags.writeable
            assert (back.dtype.type, back.shape) == (sent.dtype.type, sent.shape)
            assert (back == sent).all()


@LINKS
@group()
def test_a_tensor_is_sent_as_it_was_at_the_call(link):
    for size in 4, 1 << 14, 3 << 20:
        x, array = torch.zeros(size), np.zeros(size)
        futures = []
        for step in range(4):
            futures.append(rpc.rpc_async(step % 2, identity, ((x, array),)))
            x += 1
            array += 1
        for step, future in enumerate(futures):
            assert all((back == step).all() for back in future.wait())


@LINKS
@group()
def test_large_tensors_arrive_whole_and_are_not_kept(link):
    for to in "w0", "w1":
        for size in (1 << 19) + 1, 5_000_003:
            x = torch.rand(size)
            back = rpc.rpc_sync(to, identity, ([x, x[:7].clone()],))[0]
            assert torch.equal(back, x) and back.data_ptr() != x.data_ptr()
            assert back.data_ptr() % 64 == 0


class Counting:
    def __init__(self):
        self.values = []

    def serialize(self, value):
        self.values.append(value)
        return rpc.internal.serialize(value)


@group()
def test_a_pickler_of_the_users_sees_every_call():
    with rpc.api._use_rpc_pickler(pickler := Counting()):
        assert echo(7) == 7
    assert pickler.values == [(identity, (7,), None)]


@group()
def test_what_cannot_be_pickled_fails_in_the_caller():
    for call in rpc.rpc_sync, rpc.rpc_async, rpc.remote:
        with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
            call("w1", lambda: 1)
    assert echo(1) == 1


@group()
def test_a_tensor_whose_storage_was_freed_fails_in_the_caller():
    whole = torch.ones(1000)
    views = whole, whole[100:], whole[100:].requires_grad_()
    for size in 3999, 4, 0:
        whole.untyped_storage().resize_(size)
        for view in views:
            with pytest.raises(ValueError, match="resized to less"):
                echo(view)
    # This kind has no memory either, and still has a value.
    assert echo(torch._efficientzerotensor(3)).tolist() == [0, 0, 0]


@group()
def test_a_result_is_aligned_and_free_of_the_waiters_modes():
    assert all(echo(torch.ones(size)).data_ptr() % 64 == 0 for size in range(1, 300))
    x, sparse = torch.ones(2), torch.ones(2).to_sparse()
    with torch.inference_mode(), torch.device("meta"):
        results = echo(x), rpc.rpc_async("w1", identity, (x,)).wait(), echo(sparse)
    assert all(it.is_cpu and not it.is_inference() for it in results)
