"""Fashion-MNIST with 100 labels, with a smaller network and Muon: a minute on a CPU."""

from ml_collections import ConfigDict

from lassl_jax import Augment, ConvNet, Data, LaSSL, Muon, make_config


def get_config(variant: str = "") -> ConfigDict:
    return make_config(
        variant,
        num_steps=1200,
        eval_every=100,
        log_every=50,
        data=Data(name="fashion_mnist", num_labels=100),
        augment=Augment(flip=False, padding=0.04),
        network=ConvNet(widths=(16, 32, 64), strides=(2, 2, 2)),
        method=LaSSL(
            batch_size=32,
            unlabelled_ratio=3,
            threshold=0.7,
            blpa_weight=0.5,
            bagging_rounds=2,
            ramp_start=1.0,
            ema_decay=0.99,
        ),
        optimiser=Muon(learning_rate=0.008, weight_decay=0.3),
    )
