"""What is particular to mlx-vlm. Nothing here needs mlx-lm."""
