"""Put a GP on each stage of a pretrained ResNet, and let the evidence choose among them.

    pip install transformers
    python examples/pretrained.py cifar10_subset.npz

The file holds x_train, y_train, x_test and y_test, with images as bytes (N, H, W, 3).
"""

import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetModel

from occamgp import GPClassifier, compare, nets


class Backbone(torch.nn.Module):
    """From bytes to the tensor that the ResNet expects, at less than its usual 224 pixels."""

    def __init__(self):
        super().__init__()
        self.resnet = ResNetModel.from_pretrained("microsoft/resnet-50")
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, images):
        planes = ((images / 255 - self.mean) / self.std).permute(0, 3, 1, 2)
        larger = torch.nn.functional.interpolate(planes, 96, mode="bilinear")
        return self.resnet(larger).last_hidden_state


if len(sys.argv) != 2:
    sys.exit(__doc__)
data = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}
loader = DataLoader(TensorDataset(data["x_train"], data["y_train"]), batch_size=64)
model, gp = Backbone(), GPClassifier(kernel="se")
heads = {
    f"stage {n + 1}": nets.FeatureGP(model, loader, layer=f"resnet.encoder.stages.{n}", gp=gp)
    for n in range(4)
}
print(ranking := compare(heads), end="\n\n")
for name in ranking.names:
    accuracy = np.mean(heads[name].predict(data["x_test"]) == data["y_test"].numpy())
    print(f"{name}: test accuracy {accuracy:.1%}")
