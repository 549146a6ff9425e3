"""Head loss through a filter, as a quadratic: by gradient descent, and in closed form.

python examples/head_loss.py [FILE or URL]
"""

import warnings

import filter_data
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxfit as jf

table, title = filter_data.load()
x, y = (
    table["rate"][:19].rename("Filtration rate (m/h)"),
    table["loss"][:19].rename("Head loss (m)"),
)
print(title, end="\n\n")

# The textbook descent: each column scaled by its range, from zeros, at a fixed learning rate.
# It is Optax under jax.jit, with the gradient from jax.grad.
x_range, square_range = np.ptp(x), np.ptp(x**2)


def scaled_quadratic(x, a, b, c):
    return a * x**2 / square_range + b * x / x_range + c


with warnings.catch_warnings(action="ignore", category=jf.FitWarning):  # Its verdict is printed.
    plain = jf.Optax(optax.sgd(0.01), precondition=False)
    descent = jf.fit(scaled_quadratic, x, y, solver=plain, max_steps=2000, backend="jax")
exact = jf.fit("quadratic", x, y, solver="lstsq")
print(exact, end="\n\n")

print(f"plain descent: {descent.check().rss_ratio:.4f} times the optimal RSS. {descent.message}")
for solver in ("sgd", "adam"):
    result = jf.fit("quadratic", x, y, solver=solver)
    print(f"{solver}: {result.check().rss_ratio:.4f} times the optimal RSS. {result.message}")

print(f"\n{jf.fit('power_law', x, y)}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
equation = "{:.3g} x² {:+.3g} x {:+.3g}".format
a, b, c = descent.params.values()
exact.plot(left, bands=None, label=f"closed form: {equation(*exact.params.values())}")
descent.plot(
    left, data=False, linestyle="--", label=f"descent: {equation(a / square_range, b / x_range, c)}"
)
descent.plot_history(right).axhline(exact.history[-1], label="optimum")
right.legend(frameon=False)
figure.suptitle(title)
figure.savefig("head_loss.png", dpi=130)
print("\nWrote head_loss.png")
