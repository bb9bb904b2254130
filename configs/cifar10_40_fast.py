"""CIFAR-10 with 40 labels, from scratch: minutes on one H100."""

from ml_collections import ConfigDict

from lassl_jax import load_config


def get_config(variant: str = "") -> ConfigDict:
    return load_config(f"cifar10_250_fast:{variant}", {"data.num_labels": 40, "num_steps": 70_000})
