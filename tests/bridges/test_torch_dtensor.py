"""`DTensor` arguments give what whole tensors give: two processes on the CPU, or one on a GPU."""

import copy

import numpy as np
import pytest

import cupyops
from tests import oracles
from tests.bridges.calls import GRADIENTS, Call
from tests.bridges.tensors import get, on_each_device, put, torch
from tests.bridges.training import NETWORK_WEIGHTS, check_step, network, values
from tests.oracles import channels_last, normal

dtensor = pytest.importorskip("torch.distributed.tensor")
debug = pytest.importorskip("torch.distributed.tensor.debug")
ROWS, COLUMNS, WHOLE = dtensor.Shard(0), dtensor.Shard(1), dtensor.Replicate()
BATCHED = ("x", "target", "a", "grad_output", "residual", "queries")


def spread(tensor, mesh, placement):
    placements = [placement if tensor.ndim > getattr(placement, "dim", 0) else WHOLE]
    return dtensor.distribute_tensor(tensor.detach(), mesh, placements).requires_grad_(tensor.requires_grad)


def whole(tensors):
    return get([tensor.full_tensor() for tensor in tensors])


def arguments(call, mesh, batch=ROWS, others=WHOLE):
    tensors = put(call.arrays, mesh.device_type, call.name in GRADIENTS)
    return [
        spread(t, mesh, batch if key in BATCHED else others)
        for key, t in zip(call.keys, tensors, strict=True)
    ]


def check(call, mesh, *placements, function=None):
    inputs = arguments(call, mesh, *placements)
    results = (function or call)(*inputs)
    call.check(whole(results))
    if call.name in GRADIENTS:
        (g,) = put([call.grad_output()], mesh.device_type)
        found = torch.autograd.grad(results[0], inputs, spread(g.to(results[0].dtype), mesh, ROWS))
        call.check_gradients(whole(found))
    return results


def other_shardings_are_gathered(mesh):
    for name in ("lrn", "huber_loss", "adder_conv2d", "l1_cdist"):
        for placements in ((ROWS, ROWS), (COLUMNS, WHOLE), (WHOLE, ROWS)):
            check(Call(name), mesh, *placements)


def a_split_batch_is_never_gathered(mesh):
    for name in oracles.EXAMPLES:
        call = Call(name)
        inputs = arguments(call, mesh)
        with debug.CommDebugMode() as traffic:
            results = call(*inputs)
        assert all("all_reduce" in str(op) for op in traffic.get_comm_counts()), name
        assert not any(result.placements[0].is_partial() for result in results)  # item() would be wrong
        check(call, mesh)


def uneven_shards_and_broadcasts(mesh):
    for batch in (3, 1):  # the second leaves a rank with nothing
        x = normal((batch, 4, 5, 6))
        for call in (
            Call("huber_loss", x=x, target=0.5),
            Call(
                "smooth_l1_loss_and_grad",
                x=x,
                target=normal(6),
                weight=abs(normal((1, 4, 1, 1))),
                reduction="mean",
            ),
            Call("huber_loss_grad", x=x.astype("float16"), target=0.0, grad_output=1024.0),
            Call("lrn", x=x, axis=0),
            Call("lrn", x=channels_last(x)),
            Call("adder_conv2d", x=x, eta=0.2),
            Call("adder_conv2d", x=x[0], bias=None),
            Call("l1_cdist", a=x[:, 0, 0], b=normal((batch, 6), seed=1)),
            Call("l1_cdist", a=x[:, 0], b=normal((2, 1, 3, 6), seed=1)),
        ):
            check(call, mesh)


def all_ranks_share_one_grid(mesh):
    x = normal((3, 4, 5, 6))
    x[0, 0, 0, 0], x[2, 0, 0, 0] = -7, 9
    if mesh.device_type == "cpu":  # on a GPU, it may reach other outputs
        x[2, 3, 4, 5] = np.inf
    for images in (x, x[:1]):
        residual = normal((len(images), 3, 5, 6))
        for call in (
            Call("adder_conv2d", x=images, bits=4),
            Call("adder_conv2d_fused", x=images, bits=4, residual=residual),
        ):
            expected = get(call(*put(call.arrays, mesh.device_type)))
            np.testing.assert_allclose(whole(call(*arguments(call, mesh))), expected, 1e-5, 1e-4)


def training_takes_the_steps_of_one_process(mesh):
    alone, x = network().to(mesh.device_type), torch.randn(4, 3, 6, 6).to(mesh.device_type)
    shared = dtensor.distribute_module(copy.deepcopy(alone), mesh)
    for model, batch in ((alone, x), (shared, spread(x, mesh, ROWS))):
        for _ in range(2):
            cupyops.huber_loss(model(batch), 0.0).backward()
    for found, expected in zip(
        *(values(p.grad for p in m.parameters()) for m in (shared, alone)), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5, equal_nan=False)
    check_step(shared, NETWORK_WEIGHTS)

    bare = torch.nn.ParameterList([spread(torch.randn(2, 3, 3, 3), mesh, WHOLE)])
    for _ in range(2):
        cupyops.adder_conv2d(spread(x, mesh, ROWS), bare[0], eta=0.3).sum().backward()
    check_step(bare, {"0": 0.3})


def compiled(mesh):
    for call in (Call("adder_conv2d", eta=0.2), Call("huber_loss")):
        check(call, mesh, function=torch.compile(call, fullgraph=True, backend="aot_eager"))


def mistakes(mesh):
    x = torch.ones(2, 3, device=mesh.device_type)
    with pytest.raises(TypeError, match="target must be a DTensor"):
        cupyops.huber_loss(spread(x, mesh, ROWS), x)
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(3, 2\)"):
        cupyops.l1_cdist(spread(x, mesh, ROWS), spread(x.T.contiguous(), mesh, WHOLE))


def run_rank(rank, ranks, device, store):
    """All in one, since starting the processes takes longest."""
    torch.manual_seed(0)
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh(device, (ranks,))
        compiled(mesh)  # first, so that the compiler meets the first DTensor
        other_shardings_are_gathered(mesh)
        a_split_batch_is_never_gathered(mesh)
        uneven_shards_and_broadcasts(mesh)
        all_ranks_share_one_grid(mesh)
        training_takes_the_steps_of_one_process(mesh)
        mistakes(mesh)
    finally:
        torch.distributed.destroy_process_group()


@on_each_device
def test_several_ranks(device, tmp_path, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    if device == "cuda":
        run_rank(0, 1, device, tmp_path / "store")
    else:
        torch.multiprocessing.spawn(run_rank, (2, device, tmp_path / "store"), nprocs=2)
