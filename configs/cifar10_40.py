"""CIFAR-10 with 40 labels, as in the LaSSL paper."""

from ml_collections import ConfigDict

from lassl_jax import Data, make_config


def get_config(variant: str = "") -> ConfigDict:
    return make_config(variant, data=Data(name="cifar10", num_labels=40))
