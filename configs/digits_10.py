"""scikit-learn's digits with one label for each class, at the paper's τ and η."""

from ml_collections import ConfigDict

from lassl_jax import SGD, Augment, ConvNet, Data, LaSSL, make_config


def get_config(variant: str = "") -> ConfigDict:
    return make_config(
        variant,
        num_steps=1000,
        eval_every=50,
        log_every=25,
        data=Data(name="digits", num_labels=10),
        augment=Augment(flip=False, padding=0.0),
        network=ConvNet(widths=(16, 32), strides=(1, 2)),
        method=LaSSL(batch_size=32, unlabelled_ratio=3, bagging_rounds=2, ramp_start=1.0),
        optimiser=SGD(learning_rate=0.1),
    )
