"""The reasons for which a network's gradients can miss part of the change in its output."""

from collections.abc import Collection
from enum import Enum

BLACK_BOX_HINT = "fallback='black_box' explains the model without gradients."


class Obstacle(Enum):
    """An operation that a gradient does not pass through. Its value completes "The model ..."."""

    NO_GRAD = "runs part of its computation under no_grad or inference_mode (remove that context)"
    STOP_GRADIENT = "calls stop_gradient inside a loop, a branch or a nested function (remove that call)"
    CONVERSION = "converts a tensor to NumPy or to Python numbers (keep that computation in the framework)"
    QUANTIZATION = "has a quantized layer without a float equivalent (explain the model before quantization)"
    QUANTIZED_ACTIVATIONS = "quantizes its activations, so its output jumps around that of its float equivalent"
    ROUNDING = "rounds values or casts them to integers, so its output jumps"
    SELECTION = "selects by top-k or argmax, as the routing in a mixture of experts does, so its output jumps"


def describe_obstacles(obstacles: Collection[Obstacle]) -> str | None:
    """Return a sentence that names `obstacles`, or None if there are none."""
    if not obstacles:
        return None
    causes = ", and ".join(obstacle.value for obstacle in Obstacle if obstacle in obstacles)
    return f"The model {causes}; gradients miss that part of the change."
