"""ResNet-50, written with objmod's layers: load it from Hugging Face, and classify a picture.

It needs the `pretrained` extra, and downloads 100 MB the first time.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from jaxtyping import Array, Float, PRNGKeyArray
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import objmod as om
from objmod import nn

MODEL = "microsoft/resnet-50"
Images = Float[Array, "*batch height width channels"]


class ConvNorm(om.Module):
    convolution: nn.Conv2d
    normalization: nn.BatchNorm

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, *, key: PRNGKeyArray):
        padding = size // 2
        self.convolution = nn.Conv2d(
            inputs, outputs, size, stride, padding, use_bias=False, key=key
        )
        self.normalization = nn.BatchNorm(outputs)

    def __call__(self, x: Images) -> Images:
        return self.normalization(self.convolution(x))


class Bottleneck(om.Module):
    shortcut: ConvNorm | nn.Identity
    layer: list[ConvNorm]

    def __init__(self, inputs: int, outputs: int, stride: int, *, key: PRNGKeyArray):
        rng, inner = om.Rng(key), outputs // 4
        reshapes = inputs != outputs or stride != 1
        self.shortcut = (
            ConvNorm(inputs, outputs, 1, stride, key=rng()) if reshapes else nn.Identity()
        )
        self.layer = [
            ConvNorm(inputs, inner, 1, 1, key=rng()),
            ConvNorm(inner, inner, 3, stride, key=rng()),
            ConvNorm(inner, outputs, 1, 1, key=rng()),
        ]

    def __call__(self, x: Images) -> Images:
        narrow, mix, widen = self.layer
        return jax.nn.relu(self.shortcut(x) + widen(jax.nn.relu(mix(jax.nn.relu(narrow(x))))))


class ResNet(om.Module):
    stem: nn.Sequential
    stages: list[nn.Sequential]
    head: nn.Linear

    def __init__(self, config: dict, *, key: PRNGKeyArray):
        rng, width = om.Rng(key), config["embedding_size"]
        first = ConvNorm(3, width, 7, 2, key=rng())
        self.stem = nn.Sequential(first, jax.nn.relu, nn.MaxPool2d(3, 2, 1))
        self.stages = []
        for outputs, depth in zip(config["hidden_sizes"], config["depths"], strict=True):
            blocks = [Bottleneck(width, outputs, 2 if self.stages else 1, key=rng())]
            blocks += [Bottleneck(outputs, outputs, 1, key=rng()) for _ in range(depth - 1)]
            self.stages.append(nn.Sequential(*blocks))
            width = outputs
        self.head = nn.Linear(width, len(config["id2label"]), key=rng())

    def __call__(self, images: Images) -> Float[Array, "*batch classes"]:
        x = self.stem(images)
        for stage in self.stages:
            x = stage(x)
        return self.head(x.mean((-3, -2)))


RENAME = {"resnet.embedder.embedder": "stem.0", "resnet.encoder.": "", "classifier.1": "head"}


def load() -> tuple[ResNet, list[str]]:
    """The model, ready to evaluate, and the name of each class."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    model = om.filter_eval_shape(ResNet, config, key=jax.random.key(0))  # allocates nothing
    om.load(hf_hub_download(MODEL, "model.safetensors"), model, layout="torch", rename=RENAME)
    return model.eval(), [config["id2label"][str(i)] for i in range(model.head.out_features)]


def preprocess(image: Image.Image) -> Float[np.ndarray, "224 224 3"]:
    """The middle of the picture, scaled as ImageNet's were."""
    square = ImageOps.fit(image.convert("RGB"), (256, 256), Image.Resampling.BICUBIC)
    pixels = np.asarray(square)[16:-16, 16:-16] / 255
    return ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="a picture; by default one of scikit-learn's")
    path = parser.parse_args(argv).image
    image = Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg"))

    model, labels = load()
    probabilities = np.asarray(jax.nn.softmax(om.filter_jit(model)(preprocess(image))))
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[index]}")


if __name__ == "__main__":
    main()
