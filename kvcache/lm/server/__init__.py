"""An HTTP server with mlx-lm's formats."""
