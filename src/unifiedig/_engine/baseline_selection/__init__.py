"""Selects a few weighted rows that represent a whole background.

`candidates` samples rows and weights them to match the background. `pilots` explains some rows against each candidate.
`subset` selects the candidates whose weighted values match those of all candidates. `selection` runs these in order.
"""
