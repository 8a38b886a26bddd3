"""Integrates a model behind opaque steps, which map each straight path to a curve in the model's input columns.

`trajectories` evaluates the steps at points of the paths. `knots` samples each curve until a polyline approximates it,
and `hidden_intervals` finds the short excursions that lie between those samples. `sparsity` finds the features that
each column depends on, and `mixed_columns` distributes a column's attribution among them. `attribution` passes
the polyline's chords to the model's own solver, `jumps` handles the discontinuities, and `bisection` splits the other
chords until the values converge.
"""
