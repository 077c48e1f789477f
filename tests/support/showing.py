"""A hook that logs images and texts at every kind of point, and what a dashboard must then have."""

import torch

from engine import Hook

TEXT = "<s> *{}*"
IMAGES = {"at/step": [(step, step) for step in range(5, 31, 5)], "scored": [(10, 10), (20, 20), (30, 30)]}
TEXTS = {"epoch": [(0, TEXT.format(0)), (10, TEXT.format(1)), (20, TEXT.format(2))]}


class Showing(Hook):
    """An image has its step as the value of its pixels."""

    def before_train_epoch(self, trainer):
        trainer.log_text("epoch", TEXT.format(trainer.epoch))

    def after_train_iter(self, trainer):
        if self.every_n_iters(trainer, 5):
            trainer.log_image("at/step", torch.full((2, 2), trainer.iter + 1, dtype=torch.uint8))

    def after_val(self, trainer):
        trainer.log_image("scored", torch.full((2, 2), trainer.iter, dtype=torch.uint8))


def value_of(file):
    from PIL import Image

    with Image.open(file) as image:
        return image.getpixel((0, 0))[0]
