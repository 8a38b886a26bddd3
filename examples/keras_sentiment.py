"""Word attributions for a small Keras sentiment model, trained on synthetic reviews.

The model takes word ids, so the path runs between embeddings: from the padding's to each word's.
"""

from itertools import product

import keras
import numpy as np

import unifiedig as uig

POSITIVE_WORDS, NEGATIVE_WORDS = ["good", "great", "lovely", "superb"], ["bad", "dull", "awful", "poor"]
PARTS = (
    ["the", "this"],
    ["film", "plot", "cast", "music"],
    ["was", "is"],
    ["", "really", "quite"],
    POSITIVE_WORDS + NEGATIVE_WORDS,
)
reviews = [" ".join(words) for words in product(*PARTS)]
positive = np.array([review.split()[-1] in POSITIVE_WORDS for review in reviews])
vocabulary = ["<pad>", *sorted({word for review in reviews for word in review.split()})]


def encode_texts(texts):
    return keras.utils.pad_sequences([[vocabulary.index(word) for word in text.split()] for text in texts], 5)


keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((5,), dtype="int32"),
        keras.layers.Embedding(len(vocabulary), 8, mask_zero=True),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(16, activation="tanh"),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
model.fit(encode_texts(reviews), positive, epochs=5, verbose=0)

ids = encode_texts(["the film was really great", "this plot is dull", "the cast was quite poor"])
explanation = uig.Explainer(model, background=vocabulary.index("<pad>"))(ids)

print("Each word's attribution to the log-odds that the review is positive:")
for row, values, probability in zip(ids, explanation.values, model.predict(ids, verbose=0)[:, 0], strict=True):
    words = "  ".join(f"{vocabulary[index]} {value:+.1f}" for index, value in zip(row, values, strict=True) if index)
    print(f"p = {probability:.2f}   {words}")
