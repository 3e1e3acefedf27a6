"""Running any MLX model on a cache. What is particular to a library of models comes as a Host."""
