"""SVHN with 40 labels, as in the LaSSL paper."""

from ml_collections import ConfigDict

from lassl_jax import Augment, Data, make_config


def get_config(variant: str = "") -> ConfigDict:
    config = make_config(
        variant,
        data=Data(name="svhn", num_labels=40),
        augment=Augment(flip=False),
    )
    if variant == "freematch":
        config.method.threshold_cap = 0.95
    return config
