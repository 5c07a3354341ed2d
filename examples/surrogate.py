"""Fits a damped spring to noisy measurements, with a scikit-learn network standing in for the simulator.

The network goes inside a log-density. BFGS finds its peak, and its Hessian there gives the error bars.

python examples/surrogate.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import minimize
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import onnx2jax

NAMES, LOW, HIGH = ("stiffness", "damping"), np.array([1.0, 0.1]), np.array([3.0, 0.9])
TRUTH, NOISE = np.array([2.2, 0.35]), 0.03
TIMES = np.linspace(0.5, 4, 12)


def simulate(stiffness, damping):
    """The positions of a hardening spring that is let go at 1."""

    def motion(_, state):
        position, speed = state
        return speed, -stiffness * position - position**3 - damping * speed

    return solve_ivp(motion, (0, TIMES[-1]), [1.0, 0.0], t_eval=TIMES, rtol=1e-6).y[0]


def export_surrogate(rng, runs):
    """A float32 file, as anyone would send it."""
    settings = rng.uniform(LOW, HIGH, (runs, 2))
    network = MLPRegressor(
        hidden_layer_sizes=(24,), activation="tanh", solver="lbfgs", tol=1e-5, max_iter=5000, random_state=0
    )
    pipeline = make_pipeline(StandardScaler(), network).fit(settings, [simulate(*row) for row in settings])
    positions = [("positions", FloatTensorType([None, len(TIMES)]))]
    return to_onnx(pipeline, settings[:1].astype(np.float32), final_types=positions)


def main(runs: int = 400) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    proto, measured = export_surrogate(rng, runs), rng.normal(simulate(*TRUTH), NOISE)

    with jax.enable_x64(True):  # in float32, a line search cannot tell nearby points apart
        surrogate = onnx2jax.compile(proto, precision="float64")

        def log_density(setting):
            misfit = (surrogate(setting[None]).ravel() - measured) / NOISE
            prior = (setting - (LOW + HIGH) / 2) / (HIGH - LOW)
            return -0.5 * (jnp.sum(misfit**2) + jnp.sum(prior**2))

        cost = jax.jit(jax.value_and_grad(lambda setting: -log_density(setting)))
        peak = minimize(cost, (LOW + HIGH) / 2, jac=True, method="BFGS").x
        covariance = np.linalg.inv(-jax.jit(jax.hessian(log_density))(peak))

    errors = np.sqrt(covariance.diagonal())
    for name, value, error, truth in zip(NAMES, peak, errors, TRUTH, strict=True):
        print(f"{name}: {value:.3f} +- {error:.3f} (truly {truth})")
    return peak, errors


if __name__ == "__main__":
    main()
