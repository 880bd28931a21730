"""Gradients through calls are those of a local run."""

import collections
import gc
import os
import random
import threading
import time
import weakref

import pytest
import tensor_rpc as rpc
import torch
import torch.distributed as dist
from harness import echo, fork, group, identity, join, until
from tensor_rpc import autograd

Box = collections.namedtuple("Box", "contents")
# Each worker has the same values, as leaves of its own.
WEIGHTS = [
    torch.linspace(-1, 1 + index, 3, dtype=torch.float64).requires_grad_() for index in range(3)
]
runs = collections.Counter()


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, name):
        ctx.name = name
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        runs[ctx.name] += 1
        return gradient, None


def draw(rng, inputs, depth=0):
    """A program: steps that each add values, and which of all values are its results."""
    steps, count = [], inputs
    for _ in range(rng.randrange(1, 7)):
        picks = [rng.randrange(count) for _ in range(rng.randrange(1, 4))]
        if depth < 3 and rng.random() < 0.45:
            inner = draw(rng, len(picks), depth + 1)
            how = rng.choice(["sync", "async", "remote", "later", "sparse"])
            steps.append((how, picks, (rng.randrange(3), inner)))
            count += len(inner[1])
        else:
            operation = rng.choice(["sum", "product", "weight", "constant", "counted"])
            steps.append((operation, picks, rng.randrange(1 << 30)))
            count += 1
    return steps, [rng.randrange(count // 2, count) for _ in range(rng.randrange(1, 3))]


def evaluate(program, values, weights=None, rank=None):
    """With `weights`, which has those of each rank, it makes no calls."""
    steps, results = program
    values = [value.to_dense() for value in values]
    for kind, picks, detail in steps:
        picked = [values[pick] for pick in picks]
        if kind == "sum":
            values.append(sum(picked).tanh())
        elif kind == "product":
            values.append(picked[0] * picked[-1])
        elif kind == "weight":
            values.append(picked[0] + (weights[rank] if weights else WEIGHTS)[detail % 3].sin())
        elif kind == "constant":
            values.append(picked[0].detach())
        elif kind == "counted":
            values.append(Counted.apply(picked[0], detail))
        else:
            to, inner = detail
            picked = [it.to_sparse() for it in picked] if kind == "sparse" else picked
            values += (
                evaluate(inner, picked, weights, to) if weights else call(kind, to, inner, picked)
            )
    return [values[index] for index in results]


@rpc.functions.async_execution
def evaluate_later(program, values):
    return rpc.rpc_async("w0", int).then(lambda _: evaluate(program, values))


def call(how, to, program, values):
    if how == "async":
        return rpc.rpc_async(to, evaluate, (program, values)).wait()
    if how == "remote":
        return rpc.remote(to, evaluate, (program, values)).to_here()
    return rpc.rpc_sync(to, evaluate_later if how == "later" else evaluate, (program, values))


def report(context):
    try:
        gradients = autograd.get_gradients(context)
    except RuntimeError:
        gradients = {}
    counts = dict(runs)
    runs.clear()
    return [gradients.get(weight) for weight in WEIGHTS], counts


def assert_close(actual, expected):
    zero = torch.zeros(3, dtype=torch.float64)
    torch.testing.assert_close(*(zero if it is None else it for it in (actual, expected)))


@pytest.mark.parametrize("seed", [1, 2])
@group(size=3)
def test_random_graphs_over_three_workers_match_a_local_run(seed):
    rng, reached = random.Random(seed), 0
    for _ in range(60):
        program = draw(rng, 2)
        inputs = [torch.rand(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        weights = [[it.detach().clone().requires_grad_() for it in WEIGHTS] for _ in range(3)]
        loss = lambda results: sum(results).sum() + inputs[0].sum()  # noqa: B023, E731
        loss(evaluate(program, inputs, weights, 0)).backward()
        expected_runs = dict(runs)
        runs.clear()
        with autograd.context() as context:
            autograd.backward(context, [loss(evaluate(program, inputs))])
            for x in inputs:
                assert_close(autograd.get_gradients(context).get(x), x.grad)
            total_runs = collections.Counter()
            for rank in range(3):
                gradients, counts = rpc.rpc_sync(rank, report, (context,))
                total_runs.update(counts)
                for gradient, weight in zip(gradients, weights[rank], strict=True):
                    assert_close(gradient, weight.grad)
                    reached += rank > 0 and gradient is not None
            assert all(total_runs[name] == 1 for name in expected_runs)
            assert set(total_runs.values()) <= {1}
    assert reached > 10


def apply(module, x):
    assert isinstance(module.contents.weight, torch.nn.Parameter)
    return module.contents(x.relu_())


@group()
def test_a_parameter_that_is_sent_gets_its_gradient():
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3, requires_grad=True)
    model.register_parameter("unused", torch.nn.Parameter(torch.ones(1)))
    with autograd.context() as context:
        loss = rpc.rpc_sync("w1", apply, (Box(model), x)).sum() + echo(model.bias).square().sum()
        autograd.backward(context, [loss])
        gradients = autograd.get_gradients(context)
    assert model.weight.grad is None and model.unused not in gradients
    (model(x.relu()).sum() + model.bias.square().sum()).backward()
    for leaf in x, model.weight, model.bias:
        torch.testing.assert_close(gradients[leaf], leaf.grad)


@group()
def test_graphs_in_one_context_can_run_backward_in_any_order():
    x = torch.full((2,), 3.0, requires_grad=True)
    with autograd.context() as context:
        losses = [rpc.rpc_sync("w1", torch.square, (x * x * scale,)).sum() for scale in (1, 2, 3)]
        for loss in losses[1], losses[0]:
            autograd.backward(context, [loss])
            # Its graph has been freed, and takes no part in the next pass.
            echo(loss)
        assert autograd.get_gradients(context)[x].tolist() == [4 * 27 * (4 + 1)] * 2
        with pytest.raises(RuntimeError, match="second time"):
            autograd.backward(context, [losses[0]])


@group()
def test_gradients_can_be_changed_in_place():
    a, b = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    with autograd.context() as context:
        autograd.backward(context, [echo(a + b).sum()])
        gradients = autograd.get_gradients(context)
    gradients[a][0] = 5
    assert gradients[a].tolist() == [5, 1, 1] and gradients[b].tolist() == [1, 1, 1]


@group()
def test_a_graph_from_elsewhere_is_an_error_and_no_lost_gradient():
    x = torch.ones(2, requires_grad=True)
    with autograd.context():
        y = echo(x)
    with pytest.raises(RuntimeError, match="came in a call"):
        y.sum().backward()
    with (
        autograd.context() as context,
        pytest.raises(RuntimeError, match="in the autograd context"),
    ):
        autograd.backward(context, [y.sum()])


class Fatal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        os._exit(0)


def fatal(x):
    return Fatal.apply(x)


def through(to, function, x):
    return rpc.rpc_sync(to, function, (x * 2,)) * 2


def test_a_death_during_backward_reaches_the_caller(tmp_path):
    def work(rank):
        join(rank, 3, (tmp_path / "store").as_uri())
        if rank == 0:
            x = torch.ones(2, requires_grad=True)
            with autograd.context() as context:
                loss = rpc.rpc_sync("w1", through, ("w2", fatal, x)).sum()
                with pytest.raises(RuntimeError, match=r"w2.*dead"):
                    autograd.backward(context, [loss])
        with pytest.raises(RuntimeError, match="without"):
            rpc.shutdown()

    fork(work, 3)


saved = weakref.WeakValueDictionary()
gate = threading.Event()


def hold(x):
    factor = saved["factor"] = torch.ones(2)
    return x * factor


def held():
    return len(saved), autograd._get_debug_info()["num_autograd_contexts"]


def late(x):
    gate.wait()
    return through("w2", hold, x)


def open_gate():
    gate.set()


@group(size=3)
def test_a_released_context_is_freed_everywhere_and_never_revived():
    x = torch.ones(2, requires_grad=True)
    with autograd.context():
        rpc.rpc_sync("w1", through, ("w2", hold, x))
        assert rpc.rpc_sync("w2", held) == (1, "1")
        slow = rpc.rpc_async("w1", late, (x,))
    until(lambda: rpc.rpc_sync("w1", held) == rpc.rpc_sync("w2", held) == (0, "0"))
    rpc.rpc_sync("w1", open_gate)
    assert slow.wait().tolist() == [4, 4]
    assert held() == rpc.rpc_sync("w1", held) == rpc.rpc_sync("w2", held) == (0, "0")


@group(num_worker_threads=1)
def test_a_call_that_starts_after_its_context_has_ended_does_not_revive_it():
    blocker = rpc.rpc_async("w1", wait_for_gate)
    with autograd.context():
        queued = rpc.rpc_async("w1", identity, (torch.ones(1, requires_grad=True),))
    rpc._agent.native.order("w1", open_gate, ()).wait()
    torch.futures.wait_all([blocker, queued])
    assert rpc.rpc_sync("w1", held) == (0, "0")


def wait_for_gate():
    gate.wait()


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))

    def forward(self, x, branch):
        return self.branches[branch](x)


def test_ddp_reduces_its_gradients_even_those_that_a_replica_did_not_use(tmp_path):
    def work(rank):
        join(rank, 2, (tmp_path / "store").as_uri())
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=rank, world_size=2)
        x = torch.full((1, 2), rank + 1.0)
        for _ in range(2):
            model = torch.nn.parallel.DistributedDataParallel(
                Branches(), find_unused_parameters=True, gradient_as_bucket_view=True
            )
            gc.freeze()
            model.module.branches[rank].weight.register_hook(lambda gradient: gradient * 10)
            for _ in range(3):
                with autograd.context() as context:
                    output = rpc.rpc_sync(1 - rank, identity, (model(x, rank),))
                    autograd.backward(context, [output.sum()])
                    gradients = autograd.get_gradients(context)
                weights = [branch.weight for branch in model.module.branches]
                assert [gradients[it].unique().tolist() for it in weights] == [[5], [10]]
        rpc.shutdown()

    fork(work, 2)


def test_two_ddp_modules_are_reduced_in_one_order_however_the_replicas_reach_them(tmp_path):
    def work(rank):
        join(rank, 2, (tmp_path / "store").as_uri())
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=rank, world_size=2)
        layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
        models = list(map(torch.nn.parallel.DistributedDataParallel, layers))

        def step():
            with autograd.context() as context:
                outputs = [
                    it(torch.full((1,), x)) for it, x in zip(models, (1.0, 100.0), strict=True)
                ]
                autograd.backward(context, outputs[:: 1 - 2 * rank])
                return [autograd.get_gradients(context)[it.weight].item() for it in layers]

        assert step() == [1, 100]
        autograd._ddp._modules.clear()
        autograd._ddp._watch()
        with pytest.raises(RuntimeError, match="import it earlier"):
            step()
        rpc.shutdown()

    fork(work, 2)


replica = []


def make_replica():
    replica.append(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)))


def run_replica(x, fails):
    output = replica[0](torch.full((1,), x))
    output.register_hook(lambda _: 1 / 0 if fails else None)
    return output


def test_a_leader_that_is_a_replica_hears_of_the_failure_of_another(tmp_path):
    def step(fails):
        with autograd.context() as context:
            theirs = rpc.rpc_async(1, run_replica, (3.0, fails))
            autograd.backward(context, [(run_replica(1.0, False) + theirs.wait()).sum()])
            return autograd.get_gradients(context)[replica[0].module.weight]

    def work(rank):
        dist.init_process_group("gloo", (tmp_path / "group").as_uri(), rank=rank, world_size=2)
        make_replica()
        join(rank, 2, (tmp_path / "store").as_uri())
        if rank == 0:
            assert step(fails=False) == 2
            with pytest.raises(RuntimeError, match="division by zero"):
                step(fails=True)
        rpc.shutdown()

    fork(work, 2)


def square_slowly(x):
    time.sleep(0.1)
    return x * x


@group()
def test_a_callback_is_recorded_whoever_waits_and_whenever_its_call_was_made():
    x = torch.tensor(3.0, requires_grad=True)
    earlier = rpc.rpc_async(1, square_slowly, (2,))
    with autograd.context() as context:
        late = earlier.then(lambda it: rpc.rpc_sync(1, torch.mul, (x, it.value())))
        call = rpc.rpc_async(1, square_slowly, (x,))
        unseen = torch.futures.collect_all([call]).then(lambda it: it.value()[0].value() * 10)
        with torch.no_grad():
            call.wait()
        autograd.backward(context, [x + late.wait() + unseen.wait()])
        assert autograd.get_gradients(context)[x] == 1 + 4 + 60


@group()
def test_tensors_that_overlap_cannot_be_changed_in_place_and_those_that_do_not_can():
    x = torch.ones(4, requires_grad=True)
    with autograd.context() as context:
        y = x * 1
        whole, part = echo((y, y[1:3]))
        for alias in whole, part:
            with pytest.raises(RuntimeError, match="modified inplace"):
                alias.mul_(2)
        left, right = echo((y[:2], y[2:]))
        loss = whole.sum() + part.sum() + left.mul_(10).sum() + right.mul_(100).sum()
        autograd.backward(context, [loss])
        assert autograd.get_gradients(context)[x].tolist() == [11, 12, 102, 101]


def two_heads(x):
    used, unused = WEIGHTS[0].exp() * x, WEIGHTS[1].exp() * x
    unused.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return used, unused


@group()
def test_an_unused_tensor_in_a_used_message_is_left_alone():
    with autograd.context() as context:
        for count, head in enumerate(rpc.rpc_sync("w1", two_heads, (2,)), 1):
            autograd.backward(context, [head.sum()])
            gradients, _ = rpc.rpc_sync("w1", report, (context,))
            assert sum(gradient is not None for gradient in gradients) == count


def scaled(parameter):
    return parameter * parameter.scale


@group()
def test_a_parameters_attributes_and_a_lazy_module_travel_in_a_context():
    p, q = torch.nn.Parameter(torch.tensor(3.0)), torch.nn.Parameter(torch.tensor(5.0))
    p.scale = q
    with autograd.context() as context:
        assert echo(torch.nn.LazyLinear(2))(torch.ones(3)).shape == (2,)
        autograd.backward(context, [rpc.rpc_sync("w1", scaled, (p,))])
        assert [autograd.get_gradients(context)[it] for it in (p, q)] == [5, 3]


def turn_gradients_off():
    torch.set_grad_enabled(False)


@group(num_worker_threads=1)
def test_no_mode_of_a_waiter_or_of_an_earlier_handler_loses_a_gradient():
    x = torch.tensor(3.0, requires_grad=True)
    for mode in [torch.no_grad, torch.inference_mode] * 10:
        rpc.rpc_sync("w1", turn_gradients_off)
        with autograd.context() as context:
            future = rpc.rpc_async("w1", torch.square, (x,))
            with mode():
                y = future.wait()
            autograd.backward(context, [y + x])
            assert autograd.get_gradients(context)[x] == 7
    with autograd.context(), pytest.raises(RuntimeError, match="carries no gradients"):
        rpc.rpc_sync("w1", "any", (x,))


def with_hook(is_stuck):
    y = WEIGHTS[0] * 2
    y.register_hook(lambda _: wait_for_gate() if is_stuck else 1 / 0)
    return y


@group(size=4)
def test_an_error_reaches_the_caller_while_other_workers_are_stuck():
    with autograd.context() as context:
        roots = [rpc.rpc_sync(to, with_hook, (to != 2,)).sum() for to in (1, 2, 3)]
        with pytest.raises(RuntimeError, match="Error on Node 2: division by zero"):
            autograd.backward(context, roots)
    for to in 1, 3:
        rpc.rpc_sync(to, open_gate)


def lose_the_order(*_):
    raise RuntimeError("the order is lost")


@group()
def test_a_pass_ends_though_the_order_to_run_it_fails():
    autograd._backward._run = lose_the_order
    with autograd.context() as context, pytest.raises(RuntimeError, match="the order is lost"):
        autograd.backward(context, [echo(WEIGHTS[0]).sum()])


def test_a_hook_can_call_while_more_claims_wait_than_the_window_holds(monkeypatch):
    monkeypatch.setenv("TENSOR_RPC_CALL_WINDOW", "8KiB")

    @group()
    def run():
        with autograd.context() as context:
            y = WEIGHTS[0]
            for _ in range(50):
                y = echo(y)
            y.register_hook(lambda gradient: gradient * rpc.rpc_sync("w1", abs, (-2,), timeout=10))
            autograd.backward(context, [y.sum()])
            assert autograd.get_gradients(context)[WEIGHTS[0]].tolist() == [2, 2, 2]

    run()


def test_a_successor_whose_clock_is_a_year_behind_gets_its_gradients(tmp_path):
    def work(rank):
        url, x = (tmp_path / "store").as_uri(), torch.full((2,), 3.0, requires_grad=True)
        if rank == 0:
            join(0, None, url)
            return until((tmp_path / "done").exists, 150)
        for years_ahead in 1, 0:
            join(1, None, url)
            until(lambda: len(rpc._agent.native.workers()) == 2)
            if years_ahead:
                # Contexts are numbered by the clock, in steps of 16 microseconds.
                with autograd.context() as now:
                    rpc._agent.native.contexts.skip_to(now + 365 * 86_400 * 62_500)
            with autograd.context() as context:
                autograd.backward(context, [rpc.rpc_sync("w0", torch.square, (x,)).sum()])
                assert autograd.get_gradients(context)[x].tolist() == [6, 6]
            until(lambda: rpc.rpc_sync("w0", held)[1] == "0")
            rpc.shutdown()
        (tmp_path / "done").touch()

    fork(work, 2)
