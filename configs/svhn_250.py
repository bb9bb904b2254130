"""SVHN with 250 labels, as in the LaSSL paper."""

from ml_collections import ConfigDict

from lassl_jax import load_config


def get_config(variant: str = "") -> ConfigDict:
    return load_config(f"svhn_40:{variant}", {"data.num_labels": 250})
