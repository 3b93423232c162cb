"""Train ResNet-20 with adder layers, or with ordinary convolutions, and save its weights and its curves.

It saves after every epoch, and --resume goes on from there. --evaluate scores a checkpoint, such as the
published ResNet20-AdderNet.pth. For several GPUs, start it with torchrun --nproc-per-node N.

Needs PyTorch, torchvision, tqdm and matplotlib.
"""

import argparse
import math
import os
import pickle
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import resnets
import torch
import torch.distributed as dist
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

DATASETS = {"fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
CHANNELS = {"fashion-mnist": 1, "cifar10": 3}
SIDE = 32
# The published code's deviations and means for CIFAR-10. The former are not those of the whole data set.
PUBLISHED_STATISTICS = (0.2023, 0.1994, 0.2010), (0.4914, 0.4822, 0.4465)
RECIPE = "epochs", "batch", "lr", "augment", "seed"  # a resumed run must keep these; the rest name its files
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # from torchrun
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", 0))

History = list[tuple[float, float]]  # each epoch's training loss and test accuracy


@dataclass
class Split:
    """A whole split on the device: a DataLoader would take longer than the training step."""

    images: Tensor
    labels: Tensor


def load(dataset: str, folder: Path, device: str, published: bool = False) -> tuple[Split, Split]:
    import torchvision

    splits = []
    for train in (True, False):
        source = getattr(torchvision.datasets, DATASETS[dataset])(folder, train=train, download=True)
        pixels = torch.as_tensor(source.data, device=device)
        images = pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)
        margin = (SIDE - images.shape[-1]) // 2
        splits.append(
            Split(F.pad(images.float(), [margin] * 4), torch.as_tensor(source.targets, device=device))
        )
    std, mean = torch.std_mean(splits[0].images, (0, 2, 3), keepdim=True)
    if published:
        std, mean = 255 * torch.tensor(PUBLISHED_STATISTICS, device=device)[..., None, None]
    for split in splits:
        split.images.sub_(mean).div_(std)
    return splits[0], splits[1]


def augment(images: Tensor) -> Tensor:
    """Shift each image by up to four pixels, and mirror half of them."""
    count, device = len(images), images.device
    windows = F.pad(images, [4] * 4).unfold(2, SIDE, 1).unfold(3, SIDE, 1)
    top, left = torch.randint(9, (2, count), device=device)
    shifted = windows[torch.arange(count, device=device), :, top, left]
    return torch.where(torch.rand(count, 1, 1, 1, device=device) < 0.5, shifted.flip(3), shifted)


def predict(model: nn.Module, images: Tensor, amp: bool) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16, enabled=amp):
        return model(images.to(memory_format=torch.channels_last)).float()


@torch.no_grad()
def accuracy(model: nn.Module, split: Split, args: argparse.Namespace) -> float:
    model.eval()
    predictions = torch.cat([predict(model, x, args.amp).argmax(1) for x in split.images.split(args.batch)])
    return (predictions == split.labels).float().mean().item()


def read(path: Path, trust: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=not trust)
    except pickle.UnpicklingError as error:
        if trust:
            sys.exit(f"{path} is no checkpoint: {error}")
        cause = (
            "it holds more than tensors"
            if zipfile.is_zipfile(path)
            else "it is not in the zip format of PyTorch 1.6 and later (the published checkpoint is older)"
        )
        sys.exit(
            f"PyTorch {torch.__version__} cannot read {path} safely: {cause}. If you trust its source, pass "
            "--trust, which lets the file run any code."
        )
    except (OSError, EOFError, RuntimeError, LookupError) as error:
        sys.exit(f"cannot read {path}: {error!r}")


def write(state: Any, path: Path) -> None:
    """A run that is killed leaves a whole file."""
    draft = path.with_name(f"{path.name}.part")
    torch.save(state, draft)
    draft.replace(path)


def checkpoint_path(args: argparse.Namespace) -> Path:
    precision = (f"-{args.bits}bit" if args.bits else "") + ("-amp" if args.amp else "")
    return args.output / f"resnet20-{args.layer}{precision}-{args.dataset}.pth"


def save(
    model: nn.Module, optimizer: torch.optim.Optimizer, history: History, args: argparse.Namespace
) -> None:
    """The state dict alone, and beside it all that --resume needs."""
    weights = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    recipe = {name: getattr(args, name) for name in RECIPE}
    run = {"model": weights, "optimizer": optimizer.state_dict(), "history": history, "recipe": recipe}
    write(weights, checkpoint_path(args))
    write(run, checkpoint_path(args).with_suffix(".resume"))


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, args: argparse.Namespace) -> History:
    run = read(checkpoint_path(args).with_suffix(".resume"), args.trust)
    if changed := [
        f"{name}={value}" for name, value in run["recipe"].items() if getattr(args, name) != value
    ]:
        sys.exit(f"--resume needs the settings of the saved run, which had {', '.join(changed)}")
    model.load_state_dict(run["model"])
    optimizer.load_state_dict(run["optimizer"])
    return list(run["history"])


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, train: Split, epoch: int, args: argparse.Namespace
) -> float:
    """Returns the mean loss. All ranks, and a resumed run, draw the same batches; each takes a share."""
    torch.manual_seed(hash((args.seed, epoch)))
    model.train()
    steps, losses = len(train.labels) // args.batch, []
    images = augment(train.images) if args.augment else train.images
    order = torch.randperm(len(images), device=args.device)[: steps * args.batch].view(steps, RANKS, -1)
    batches = tqdm(order[:, RANK], f"epoch {epoch + 1}", leave=False, disable=True if RANK else None)
    for step, indices in enumerate(batches, epoch * steps):
        optimizer.param_groups[0]["lr"] = args.lr * (1 + math.cos(math.pi * step / (args.epochs * steps))) / 2
        loss = F.cross_entropy(predict(model, images[indices], args.amp), train.labels[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())  # reading it here would make the host wait for the GPU
    mean = torch.stack(losses).mean()
    if RANKS > 1:
        dist.all_reduce(mean)
    return mean.item() / RANKS


def load_once(args: argparse.Namespace) -> tuple[Split, Split]:
    """One process on each machine goes first, since it may have to download."""
    if RANKS > 1 and LOCAL_RANK:
        dist.barrier()
    splits = load(args.dataset, args.data, args.device)
    if RANKS > 1 and not LOCAL_RANK:
        dist.barrier()
    return splits


def fit(model: nn.Module, args: argparse.Namespace) -> None:
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=5e-4)
    history = resume(model, optimizer, args) if args.resume else []
    train, test = load_once(args)
    if args.batch > len(train.labels):
        sys.exit(f"--batch is more than the {len(train.labels)} training images")
    args.output.mkdir(parents=True, exist_ok=True)
    shared, start = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model, time.perf_counter()
    for epoch in range(len(history), args.epochs):
        loss = train_epoch(shared, optimizer, train, epoch, args)
        history.append((loss, accuracy(model, test, args) if RANK == 0 else math.nan))
        if RANK == 0:
            save(model, optimizer, history, args)
            elapsed = time.perf_counter() - start
            scores = f"loss {loss:.4f}  test accuracy {history[-1][1]:6.2%}"
            print(f"epoch {epoch + 1:3}  {scores}  {elapsed:6.1f} s", flush=True)
    if RANK == 0:
        curves = checkpoint_path(args).with_suffix(".png")
        plot(history, f"ResNet-20 with {args.layer} layers on {args.dataset}", curves)
        print(f"saved {checkpoint_path(args)} and {curves}")


def evaluate(model: nn.Module, args: argparse.Namespace) -> None:
    state = read(args.evaluate, args.trust)
    # The published code saves a DataParallel wrapper, which this script never does.
    published = isinstance(state, dict) and "module.conv1.weight" in state and args.dataset == "cifar10"
    try:
        model.load_state_dict({name.removeprefix("module."): tensor for name, tensor in state.items()})
    except (AttributeError, RuntimeError) as error:
        sys.exit(
            f"{args.evaluate} is not the state dict of a ResNet-20 with --layer {args.layer} and --dataset "
            f"{args.dataset}; the published one needs --dataset cifar10.\n{error}"
        )
    _, test = load(args.dataset, args.data, args.device, published)
    note = ", normalised as in the published code" if published else ""
    print(f"test accuracy {accuracy(model, test, args):.2%} on {len(test.labels)} images{note}")


def plot(history: History, title: str, path: Path) -> None:
    figure = Figure((8, 3), layout="constrained")
    figure.suptitle(title)
    for index, label in enumerate(("training loss", "test accuracy")):
        axes = figure.add_subplot(1, 2, index + 1, xlabel="epoch", ylabel=label)
        axes.plot(range(1, len(history) + 1), [epoch[index] for epoch in history], marker=".")
    figure.savefig(path)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--layer", choices=resnets.LAYERS, default="adder", help="the kind of the inner layers")
    add("--bits", type=int, choices=[*range(2, 9), 16], help="of the adders' arithmetic, if not exact")
    add("--amp", action="store_true", help="bfloat16 autocast, under which adders on a GPU take 16 bits")
    add("--dataset", choices=DATASETS, default="fashion-mnist", help="downloaded if it is not in --data")
    add("--data", type=Path, default=Path("data"), help="torchvision's folder of data sets")
    add("--output", type=Path, default=Path("runs"), help="the folder for the checkpoint and the plot")
    add("--epochs", type=int, default=15, help="an adder's test accuracy stays near chance for the first few")
    add("--batch", type=int, default=256, help="images in a step, over all processes")
    add("--lr", type=float, default=0.1, help="the first learning rate; it falls to 0 along a cosine")
    add("--augment", action="store_true", help="shift and mirror the images, as is usual for CIFAR-10")
    add("--seed", type=int, default=0, help="for the weights and the order of the images")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="a CPU takes many hours")
    add("--trust", action="store_true", help="read a checkpoint even if it could run code")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="go on with the run that these settings saved in --output")
    add("--evaluate", type=Path, metavar="CHECKPOINT", help="only print this state dict's test accuracy")
    args = parser.parse_args(argv)
    if args.epochs < 1 or args.batch < 2 * RANKS:
        parser.error("--epochs must be at least 1, and --batch at least 2 in each process for BatchNorm")
    if args.batch % RANKS:
        parser.error(f"--batch must be a multiple of the {RANKS} processes")
    if args.bits and args.layer != "adder":
        parser.error("--bits is a setting of adder layers")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    if RANKS > 1 and args.device == "cuda":
        torch.cuda.set_device(LOCAL_RANK)
    torch.manual_seed(args.seed)
    torch.backends.cudnn.benchmark = True
    model = resnets.resnet20(args.layer, channels=CHANNELS[args.dataset], bits=args.bits)
    model.to(args.device).to(memory_format=torch.channels_last)
    if args.evaluate:
        if RANK == 0:
            evaluate(model, args)
        return
    if RANKS > 1:
        dist.init_process_group("gloo" if args.device == "cpu" else "nccl")
    fit(model, args)
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
