"""CIFAR-100 with 2,500 labels, as in the LaSSL paper."""

from ml_collections import ConfigDict

from lassl_jax import Data, WideResNet, make_config


def get_config(variant: str = "") -> ConfigDict:
    return make_config(
        variant,
        data=Data(name="cifar100", num_labels=2500),
        network=WideResNet(width=8),
    )
