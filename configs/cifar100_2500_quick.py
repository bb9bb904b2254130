"""CIFAR-100 with 2,500 labels and a small network, at the paper's batch size."""

from ml_collections import ConfigDict

from lassl_jax import SGD, ConvNet, Data, LaSSL, make_config


def get_config(variant: str = "") -> ConfigDict:
    return make_config(
        variant,
        num_steps=1500,
        eval_every=250,
        log_every=50,
        data=Data(name="cifar100", num_labels=2500),
        network=ConvNet(widths=(16, 32, 64), strides=(2, 2, 2)),
        method=LaSSL(bagging_rounds=2, ramp_start=1.0),
        optimiser=SGD(learning_rate=0.1),
    )
