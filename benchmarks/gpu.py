"""Training, inference and scoring on a GPU, against plain fp32 PyTorch on the same networks.

The peers keep PyTorch's defaults, so their convolutions use TF32. They have as many loader workers
as we do, pinned memory, and `cudnn.benchmark` where we have it. The networks start from random
weights, and inference uses them as the timed training leaves them.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import tasnir_a2d2 as ta
from baselines.card import Card, InputGeometry
from baselines.checkpoint import encode_checkpoint
from baselines.hardware import default_workers
from baselines.inference.predictor import Predictor
from baselines.models import Network, build_network
from baselines.pixels import MEAN, STD
from baselines.recipes import Recipe, load_recipe
from baselines.training.trainer import Batches, ProcessGroup, Trainer, join_group
from benchmarks.harness import Row, compare, milliseconds, real_data, report
from benchmarks.real_frames import compose
from benchmarks.training_crops import ImreadDataset, png_pairs
from devkit.arrays import Array
from devkit.metrics.masks import summed_confusion

RECIPES = "a2d2-pspnet-r101", "tas-nir-deeplabv3plus"
FRAMES = 400
GPU = torch.device("cuda")
WORKERS = default_workers(GPU)
Step = Callable[[Any], object]


def image_time(step: Step, batches: Iterable[Any], batch_size: int) -> float:
    """Measure the milliseconds for each image, after using up the batches that were prefetched."""

    def take(count: int) -> None:
        for batch in islice(stream, count):
            step(batch)
        torch.cuda.synchronize()

    stream = iter(batches)
    take(2 * WORKERS)
    return milliseconds(lambda: take(3 * WORKERS)) / (3 * WORKERS * batch_size)


def plain_step(recipe: Recipe, classes: int) -> Step:
    network = build_network(recipe, classes).to(GPU)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)

    def step(batch: Any) -> None:
        images, labels = (tensor.to(GPU, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        sum(cross_entropy(head, labels, ignore_index=255) for head in network(images)).backward()
        optimizer.step()

    return step


def imread_loader(folder: Path, frames: ta.Dataset, side: int | None, batch_size: int) -> Any:
    items = ImreadDataset(png_pairs(folder) * (20 if side else 1), frames.taxonomy, side)
    return DataLoader(items, batch_size, num_workers=WORKERS, pin_memory=True)


def training(trainer: Trainer, folder: Path, sources: dict[str, ta.Dataset]) -> Iterator[Row]:
    recipe, frames, size = trainer.recipe, sources["PNG files"], trainer.recipe.batch_size
    step = plain_step(recipe, len(frames.taxonomy))
    loader = imread_loader(folder, frames, recipe.crop_size[0], size)
    ours, theirs = Batches(frames, recipe, trainer.group).at(0), next(iter(loader))
    yield Row(
        f"train {recipe.model}, from a batch on the GPU",
        image_time(trainer.train_step, repeat([tensor.to(GPU) for tensor in ours]), size),
        image_time(step, repeat([tensor.to(GPU) for tensor in theirs]), size),
    )
    peer = image_time(step, loader, size)
    for name, dataset in sources.items():
        batches = Batches(dataset, recipe, trainer.group).from_step(0)
        time = image_time(trainer.train_step, batches, size)
        yield Row(f"train {recipe.model}, from {name}", time, peer, target=2)


@torch.inference_mode()
def plain_labels(network: Network, image: Array) -> Array:
    pixels, mean, std = (torch.as_tensor(a, device=GPU) for a in (image, MEAN[:3], STD[:3]))
    images = ((pixels / 255 - mean) / std).permute(2, 0, 1)[None].contiguous()
    labels: Array = network(images)[0][0].argmax(0).byte().cpu().numpy()
    return labels


def inference(predictor: Predictor, plain: Network, sample: ta.Sample) -> Iterator[Row]:
    for width, height in (1200, 480), sample.size:
        image = sample.resized(width=width, height=height).image()
        in_memory = ta.Sample.from_arrays(image).resized(width=width, height=height)
        equal = 100 * (predictor.labels(in_memory) == plain_labels(plain, image)).mean()
        yield compare(
            f"{predictor.card.recipe.model} at {width}x{height}: {equal:.2f}% of labels equal",
            lambda in_memory=in_memory: predictor.labels(in_memory),
            lambda image=image: plain_labels(plain, image),
            target=2,
            rounds=50,
        )


def scoring(predictor: Predictor, plain: Network, folder: Path, frames: ta.Dataset) -> Row:
    classes = len(frames.taxonomy)

    @torch.inference_mode()
    def peer() -> object:
        counts = torch.zeros(256 * 256, dtype=torch.int64, device=GPU)
        for batch in imread_loader(folder, frames, None, 1):
            image, label = (tensor.to(GPU, non_blocking=True) for tensor in batch)
            pairs = label * 256 + plain(image)[0].argmax(1)
            counts += pairs.flatten().bincount(minlength=len(counts))
        return counts.cpu()

    return compare(
        f"score {predictor.card.recipe.model} on {len(frames)} PNG frames",
        lambda: summed_confusion(predictor.pairs(frames), classes),
        peer,
        target=2,
        rounds=1,
        items=len(frames),
    )


def as_loaded(trainer: Trainer, card: Card, file: Path) -> Predictor:
    card = replace(card, step=card.recipe.steps)
    file.write_bytes(encode_checkpoint(trainer.result.model.state_dict(), card))
    return ta.baselines.load_run(file)


def rows(scratch: Path, group: ProcessGroup) -> Iterator[Row]:
    folder = compose(real_data(), scratch / "frames", FRAMES)
    frames = ta.open(folder).relabeled("a2d2-18")
    pack = ta.open(ta.convert(frames, scratch / "pack", to="hdf5").out)
    for name in RECIPES:
        torch.backends.cudnn.benchmark = True  # as in `a2d2 train`
        recipe = load_recipe(name, pretrained=False, background=False)
        data = {"taxonomy": frames.taxonomy, "split": "", "frames": ()}
        card = Card(recipe=recipe, geometry=InputGeometry.of(frames[0]), **data)
        trainer = Trainer(card, Batches(frames, recipe, group), group)
        yield from training(trainer, folder, {"PNG files": frames, "a pack": pack})
        torch.backends.cudnn.benchmark = False  # as in `a2d2 evaluate`
        predictor = as_loaded(trainer, card, scratch / "model.safetensors")
        plain = deepcopy(trainer.result).to(memory_format=torch.contiguous_format).eval()
        yield from inference(predictor, plain, frames[0])
        yield scoring(predictor, plain, folder, frames)


def main() -> None:
    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    with tempfile.TemporaryDirectory() as scratch, join_group("cuda") as group:
        machine = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {WORKERS} workers"
        report(f"An image's time on {machine}", rows(Path(scratch), group))


if __name__ == "__main__":
    main()
