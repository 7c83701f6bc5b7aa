"""Trains the demo's network, and writes digits.lahar beside this file.

The data is the Optical Recognition of Handwritten Digits set (E. Alpaydin and C. Kaynak, UCI Machine Learning
Repository, CC BY 4.0), as scikit-learn ships it.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import lahar

MODEL = Path(__file__).with_name("digits.lahar")


def digits(*, held_out):
    """Images of 8×8 with values up to 16, and their labels. Every fourth is held out."""
    data = load_digits()
    chosen = (np.arange(len(data.target)) % 4 == 0) == held_out
    return data.images[chosen].astype(np.float32), data.target[chosen]


def main():
    images, labels = digits(held_out=False)
    network = MLPClassifier((128,) * 5, alpha=0.1, max_iter=1000, random_state=0)
    network.fit(images.reshape(-1, 64) / 16, labels)

    b = lahar.GraphBuilder()
    x = b.Flatten(b.input("images", "float32", ("batch", 8, 8))) / 16
    for weights, bias in zip(network.coefs_[:-1], network.intercepts_, strict=False):
        x = b.Relu(x @ weights + bias)
    lahar.save(b.build({"probabilities": b.Softmax(x @ network.coefs_[-1] + network.intercepts_[-1])}), MODEL)


if __name__ == "__main__":
    main()
