"""The functions that models are translated into: affine maps, activations, probabilities, losses and combinators."""
