"""Train a small network in your own PyTorch loop, on any data that `ta.open` reads.

pip install '.[baselines]'
python examples/torch_loop.py DATA [EPOCHS]
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import tasnir_a2d2 as ta


def main(data: str, epochs: int = 1) -> None:
    frames = ta.open(data).select(split="train", has=["image", "label"])
    augment = ta.baselines.Augmentation(crop_size=(128, 128), scale_range=(0.75, 1.5))
    items = ta.baselines.TorchDataset(frames, augment)
    loader = DataLoader(items, 8, shuffle=True, num_workers=2, collate_fn=ta.baselines.collate)

    model = nn.Sequential(
        nn.Conv2d(3, 16, 5, padding=2), nn.ReLU(), nn.Conv2d(16, len(frames.taxonomy), 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    criterion = nn.CrossEntropyLoss(ignore_index=ta.IGNORE)
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            loss = criterion(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1], *map(int, sys.argv[2:]))
