"""Translates the steps of a pipeline before its final estimator.

A step is either parsed or opaque. `step_tree` represents the steps as a tree, and `trace` computes the `lineage` of the
columns through it. `parsers` parses scikit-learn's transformers, and `formula` the arithmetic of `custom` ones, which
`formula_check` verifies. `input_stages` and `parsed_encoding` express the final estimator's function in the input
columns. `assembly` builds one model, with opaque steps if parsing fails. All endpoints come from `user_call`.
`splitting` implements `attribute_after`.
"""
