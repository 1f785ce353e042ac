import numpy as np

from jaxcam.geometry import fields


def test_basis_is_orthonormal_over_the_frame():
    midpoints = (np.arange(400) + 0.5) / 200 - 1
    basis = fields.evaluate_basis(fields.build_grid(midpoints, midpoints)).reshape(
        -1, fields.TERM_COUNT
    )
    np.testing.assert_allclose(basis.T @ basis / len(basis), np.eye(fields.TERM_COUNT), atol=3e-3)


def test_quadrature_recovers_coefficients():
    nodes, coefficients_from_values = fields.build_quadrature()
    np.testing.assert_allclose(
        coefficients_from_values @ fields.evaluate_basis(nodes),
        np.eye(fields.TERM_COUNT),
        atol=1e-12,
    )


def test_basis_gradients_match_finite_differences():
    uv = np.random.default_rng(0).uniform(-1, 1, (20, 2))
    expected = [
        (fields.evaluate_basis(uv + d) - fields.evaluate_basis(uv - d)) / 2e-6
        for d in 1e-6 * np.eye(2)
    ]
    np.testing.assert_allclose(fields.evaluate_basis_gradients(uv), expected, atol=1e-6)
