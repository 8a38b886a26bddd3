"""The stages of a call: build the output scale, plan and run a solver, and verify the result."""
