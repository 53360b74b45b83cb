"""An Equinox classifier on scikit-learn's digits, with dropout, validation and resuming."""

import tempfile

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxgd


class Classifier(eqx.Module):
    hidden: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    output: eqx.nn.Linear

    def __init__(self, key):
        first, second = jax.random.split(key)
        self.hidden = eqx.nn.Linear(64, 256, key=first)
        self.dropout = eqx.nn.Dropout(0.3)
        self.output = eqx.nn.Linear(256, 10, key=second)

    def __call__(self, pixels, key=None):
        return self.output(self.dropout(jax.nn.relu(self.hidden(pixels / 16)), key=key))


def loss(model, batch, key):
    pixels, labels = batch
    logits = jax.vmap(model)(pixels, jax.random.split(key, len(pixels)))
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def predict(model, pixels):
    return jax.vmap(eqx.nn.inference_mode(model))(pixels)


def validation_loss(model, batch):
    pixels, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(predict(model, pixels), labels).mean()


x, y = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, stratify=y, random_state=0)
x, x_valid, y, y_valid = train_test_split(x, y, test_size=0.15, stratify=y, random_state=0)

with tempfile.TemporaryDirectory() as folder:
    # The second call finds the first one's checkpoint, as it would after a kill, and goes on.
    for epochs in (5, 200):
        result = jaxgd.train(
            loss,
            Classifier(jax.random.key(0)),
            (x, y),
            optax.adamw(3e-3),
            epochs=epochs,
            drop_last=True,
            keyed=True,
            validation=(x_valid, y_valid),
            validation_loss=validation_loss,
            patience=15,
            checkpoint=folder,
        )
        print(result)

accuracy = jnp.mean(predict(result.params, x_test).argmax(axis=1) == y_test)
print(f"Accuracy on {len(y_test)} held-out digits: {accuracy:.1%}")
