"""A text classifier on raw strings: one value for each word."""

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline

import unifiedig as uig

reviews = {
    "A warm and funny film with a clever plot": "liked",
    "Clever writing and a wonderful cast": "liked",
    "Funny, moving and beautifully shot": "liked",
    "A wonderful, warm story": "liked",
    "A dull film with a tired plot": "disliked",
    "Slow, dull and far too long": "disliked",
    "Tired jokes and a wooden cast": "disliked",
    "A long and wooden story": "disliked",
}
model = Pipeline([("words", TfidfVectorizer()), ("classifier", LogisticRegression(C=10))])
model.fit(list(reviews), list(reviews.values()))

# Against the empty document, only the words that a review contains get a value, so the result is sparse.
texts = ["A clever plot, but a wooden cast", "Long and dull"]
explanation = uig.Explainer(model, "", attribute_after="words")(texts)

for row, words in explanation.to_frame().groupby(level=0):
    print(f"\n{texts[row]!r}: each word's effect on the log-odds of {explanation.output_names[0]!r}")
    print(words.set_index("feature")["attribution"].sort_values().round(2).to_string(header=False))
