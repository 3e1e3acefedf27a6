"""The oldest and the newest release of each dependency that the tests have run on."""

TESTED = {"mlx": ("0.32.2", "0.32.5"), "mlx-lm": ("0.32.0", "0.32.2")}
