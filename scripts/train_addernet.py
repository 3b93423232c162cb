"""Train ResNet-20 with adder layers, or with ordinary convolutions, and save its weights and its curves.

Needs PyTorch, torchvision, tqdm and matplotlib.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import resnets
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

DATASETS = {"fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
SIDE = 32


@dataclass
class Split:
    """A whole split on the device: a DataLoader would take longer than the training step."""

    images: Tensor
    labels: Tensor


def load(dataset: str, folder: Path, device: str) -> tuple[Split, Split]:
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


def fit(model: nn.Module, train: Split, test: Split, args: argparse.Namespace) -> list[tuple[float, float]]:
    """Returns each epoch's training loss and test accuracy."""
    steps = len(train.labels) // args.batch
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * steps)
    history, start = [], time.perf_counter()
    for epoch in range(1, args.epochs + 1):
        model.train()
        images = augment(train.images) if args.augment else train.images
        order = torch.randperm(len(images), device=args.device)[: steps * args.batch].view(steps, -1)
        losses = []
        for indices in tqdm(order, f"epoch {epoch}", leave=False, disable=None):
            loss = F.cross_entropy(predict(model, images[indices], args.amp), train.labels[indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())  # reading it here would make the host wait for the GPU
        mean_loss, score = torch.stack(losses).mean().item(), accuracy(model, test, args)
        history.append((mean_loss, score))
        elapsed = time.perf_counter() - start
        print(
            f"epoch {epoch:3}  loss {mean_loss:.4f}  test accuracy {score:6.2%}  {elapsed:6.1f} s", flush=True
        )
    return history


def plot(history: list[tuple[float, float]], title: str, path: Path) -> None:
    figure = Figure((8, 3), layout="constrained")
    figure.suptitle(title)
    for index, label in enumerate(("training loss", "test accuracy")):
        axes = figure.add_subplot(1, 2, index + 1, xlabel="epoch", ylabel=label)
        axes.plot(range(1, len(history) + 1), [epoch[index] for epoch in history], marker=".")
    figure.savefig(path)


def parse_arguments() -> argparse.Namespace:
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
    add("--batch", type=int, default=256, help="images in a step")
    add("--lr", type=float, default=0.1, help="the first learning rate; it falls to 0 along a cosine")
    add("--augment", action="store_true", help="shift and mirror the images, as is usual for CIFAR-10")
    add("--seed", type=int, default=0, help="for the weights and the order of the images")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="a CPU takes many hours")
    args = parser.parse_args()
    if args.epochs < 1 or args.batch < 2:
        parser.error("--epochs must be at least 1, and --batch at least 2 for BatchNorm")
    if args.bits and args.layer != "adder":
        parser.error("--bits is a setting of adder layers")
    return args


def main() -> None:
    args = parse_arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    torch.backends.cudnn.benchmark = True
    train, test = load(args.dataset, args.data, args.device)
    model = resnets.resnet20(args.layer, channels=train.images.shape[1], bits=args.bits)
    model.to(args.device).to(memory_format=torch.channels_last)
    history = fit(model, train, test, args)

    precision = (f"-{args.bits}bit" if args.bits else "") + ("-amp" if args.amp else "")
    checkpoint = args.output / f"resnet20-{args.layer}{precision}-{args.dataset}.pth"
    curves = checkpoint.with_suffix(".png")
    torch.save(model.cpu().to(memory_format=torch.contiguous_format).state_dict(), checkpoint)
    plot(history, f"ResNet-20 with {args.layer} layers on {args.dataset}", curves)
    print(f"saved {checkpoint} and {curves}")


if __name__ == "__main__":
    main()
