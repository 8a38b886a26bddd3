"""A small JAX classifier of the wine data, trained by gradient descent."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_wine

import unifiedig as uig

wine = load_wine(as_frame=True)
X = (wine.data - wine.data.mean()) / wine.data.std()


def compute_logits(params, x):
    return jnp.tanh(x @ params["hidden"]) @ params["output"]


@jax.jit
def update_parameters(params, x, y):
    def compute_loss(params):
        return -jax.nn.log_softmax(compute_logits(params, x))[jnp.arange(len(y)), y].mean()

    return jax.tree.map(lambda weight, gradient: weight - 0.3 * gradient, params, jax.grad(compute_loss)(params))


hidden_key, output_key = jax.random.split(jax.random.key(0))
params = {"hidden": jax.random.normal(hidden_key, (13, 16)) / 4, "output": jax.random.normal(output_key, (16, 3)) / 4}
for _ in range(200):
    params = update_parameters(params, X.to_numpy(), wine.target.to_numpy())

model = uig.JaxModel(compute_logits, params=params, output_names=wine.target_names)
explanation = uig.Explainer(model, background=X[::4])(X[:5], target="predicted")

print(f"Why the first wine is {explanation.output_names[0]}:")
print(explanation.to_frame()[X.columns].iloc[0].nlargest(4).round(2).to_string())
print(f"Largest completeness error: {explanation.max_abs_completeness_error:.0e}")
