"""CIFAR-10 with 250 labels, from scratch: minutes on one H100."""

from ml_collections import ConfigDict

from lassl_jax import Data, LaSSL, Muon, PoolNet, make_config


def get_config(variant: str = "") -> ConfigDict:
    return make_config(
        variant,
        num_steps=35_000,
        eval_every=1000,
        log_every=250,
        data=Data(name="cifar10", num_labels=250),
        network=PoolNet(),
        method=LaSSL(threshold=0.9, solver="iterative", ema_decay=0.99, ramp_start=1.0),
        optimiser=Muon(),
    )
