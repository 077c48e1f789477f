"""A small GAN for the handwritten digits, with one optimizer for each half.

Run as a script, it asks the digits classifier what a trained generator draws.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from digits import DigitsNet
from torch import nn
from torch.nn.functional import softplus

from engine import MODELS, TRAINERS, EpochBasedTrainer

NOISE = 16


@MODELS.register_module()
class DigitsGAN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(NOISE, 128),
            nn.BatchNorm1d(128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.BatchNorm1d(128),
            nn.ReLU(),
            nn.Linear(128, 64),
            nn.Sigmoid(),
            nn.Unflatten(1, (1, 8, 8)),
        )
        self.discriminator = nn.Sequential(
            nn.Flatten(),
            nn.Linear(64, 128),
            nn.LeakyReLU(0.2),
            nn.Linear(128, 128),
            nn.LeakyReLU(0.2),
            nn.Linear(128, 1),
        )

    def forward(self, count: int) -> torch.Tensor:
        """Draw `count` images."""
        return self.generator(torch.randn(count, NOISE, device=self.generator[0].weight.device))


@TRAINERS.register_module()
class GANTrainer(EpochBasedTrainer):
    def train_step(self, model: nn.Module, inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        real, _ = inputs
        fake = model(len(real))
        judge = self.unwrap_module(model).discriminator

        discriminator_loss = softplus(-judge(real)).mean() + softplus(judge(fake.detach())).mean()
        self.update(discriminator_loss, "discriminator")

        generator_loss = softplus(-judge(fake)).mean()
        self.update(generator_loss, "generator")  # Its gradients don't reach the discriminator.
        return {"discriminator_loss": discriminator_loss, "generator_loss": generator_loss}


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the share of each digit in 1,000 samples of the generator.")
    parser.add_argument("gan", type=Path, help="a model file of configs/gan.yaml, such as runs/gan/latest.pth")
    parser.add_argument("classifier", type=Path, help="one of configs/digits.yaml, such as runs/digits/best.pth")
    arguments = parser.parse_args()
    gan, classifier = DigitsGAN().eval(), DigitsNet().eval()
    for model, path, job in ((gan, arguments.gan, "gan"), (classifier, arguments.classifier, "digits")):
        if not path.is_file():
            parser.error(f"there is no file {path}. `engine train configs/{job}.yaml` writes one in runs/{job}.")
        model.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
    torch.manual_seed(0)
    with torch.no_grad():
        confidence, found = classifier(gan(1000)).softmax(1).max(1)
    for digit, count in enumerate(found.bincount(minlength=10).tolist()):
        print(f"{digit}: {count / len(found):.1%}")
    print(f"mean confidence: {confidence.mean():.2f}")


if __name__ == "__main__":
    main()
