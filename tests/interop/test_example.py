import jax_to_torch
import pytest


@pytest.mark.slow
def test_the_loss_curve_is_unbroken_only_if_the_state_moves_too(tmp_path):
    with_state, weights_only = jax_to_torch.main(["--steps=60", f"--out={tmp_path}"])
    assert with_state < 1e-3 and weights_only > 1e-2
    assert (tmp_path / "jax_to_torch.png").stat().st_size > 5000
