"""An MNIST classifier in TensorFlow's own Keras, with the recipe of TensorFlow's first tutorial."""

import argparse
import gzip
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"

import numpy as np
import tensorflow as tf

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--lr", type=float, default=0.001)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()


def read(name):
    images, labels = (arguments.data / f"{name}-{part}-ubyte.gz" for part in ("images-idx3", "labels-idx1"))
    pixels = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16).reshape(-1, 784)
    return pixels / np.float32(255), np.frombuffer(gzip.decompress(labels.read_bytes()), np.uint8, offset=8)


tf.keras.utils.set_random_seed(arguments.seed)
layers = tf.keras.layers
model = tf.keras.Sequential([layers.Dense(128, "relu"), layers.Dropout(0.2), layers.Dense(10, "softmax")])
model.compile(tf.keras.optimizers.Adam(arguments.lr), "sparse_categorical_crossentropy", metrics=["accuracy"])
report = tf.keras.callbacks.LambdaCallback(
    on_epoch_end=lambda _, logs: print(f"valid score {logs['val_accuracy']:.4f}")
)
fitting = {"validation_split": 1 / 12, "validation_batch_size": 1000, "callbacks": [report], "verbose": 0}
model.fit(*read("train"), arguments.batch_size, arguments.epochs, **fitting)
print(f"test score {model.evaluate(*read('t10k'), 1000, verbose=0)[1]:.4f}")
