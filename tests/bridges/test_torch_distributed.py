"""The step rule over several processes: two on the CPU, or one on a GPU."""

import copy

import pytest

from tests.bridges.tensors import on_each_device, torch
from tests.bridges.training import NETWORK_WEIGHTS, check_step, layers, network, nn

fsdp = pytest.importorskip("torch.distributed.fsdp")


def backward(model, device):
    """Each rank has batches of its own."""
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    for x in torch.randn(2, 2, 3, 6, 6, generator=generator):
        model(x.to(device)).mean().backward()


def mesh(device, *shape):
    names = ("replicas", "shards")[-len(shape) :]
    return torch.distributed.device_mesh.init_device_mesh(device, shape, mesh_dim_names=names)


def data_parallel(device, ranks):
    model = network().to(device)
    backward(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), device)
    check_step(model, NETWORK_WEIGHTS)


def data_parallel_without_eta_takes_the_steps_of_one_process(device, ranks):
    alone = network(eta=None).to(device)
    shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    for x in torch.randn(2, 4, 3, 6, 6, device=device):
        for model, batch in ((alone, x), (shared, x.chunk(ranks)[torch.distributed.get_rank()])):
            model.zero_grad()
            model(batch).mean().backward()
            layers.scale_adder_gradients(model)
            torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(list(shared.parameters()), list(alone.parameters()))


def fully_shard(device, ranks):
    for shape in ((ranks,), (ranks, 1), (1, ranks)):
        # Five filters split unevenly, and one leaves a rank with nothing.
        model, devices = network().append(layers.AdderLinear(5, 1)).to(device), mesh(device, *shape)
        nn.utils.parametrize.register_parametrization(model[3], "adder", nn.PReLU(device=device))
        for module in (model[0], model):
            fsdp.fully_shard(module, mesh=devices)
        with torch.autocast(device, torch.float16):
            backward(model, device)
        computed = "3.parametrizations.adder.original 3.parametrizations.adder.0.weight"
        check_step(model, dict.fromkeys(("0.adder", computed, "5.adder", "6.adder"), 0.2))


def fully_shard_without_eta(device, ranks):
    model = fsdp.fully_shard(network(eta=None).to(device), mesh=mesh(device, ranks))
    backward(model, device)

    def step():
        layers.scale_adder_gradients(model)
        torch.optim.SGD(model.parameters(), 1).step()

    check_step(model, NETWORK_WEIGHTS, step)


def the_older_wrapper_is_out_of_reach(device, ranks):
    for original in (False, True):
        model = fsdp.FullyShardedDataParallel(
            layers.AdderConv2d(3, 4, 3), device_id=torch.device(device), use_orig_params=original
        )
        backward(model, device)
        with pytest.raises(ValueError, match="fully_shard"):
            layers.scale_adder_gradients(model)
        check_step(model, {})
        with pytest.raises(ValueError, match="GradScaler"), torch.autocast(device, torch.float16):
            backward(model, device)


def run_rank(rank, ranks, device, store):
    """All in one, since starting the processes takes longest."""
    torch.manual_seed(0)
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    try:
        data_parallel(device, ranks)
        data_parallel_without_eta_takes_the_steps_of_one_process(device, ranks)
        fully_shard(device, ranks)
        fully_shard_without_eta(device, ranks)
        if device == "cpu":  # with one rank it shards nothing
            the_older_wrapper_is_out_of_reach(device, ranks)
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
