"""Methods that are written with `sgg_jax.parts` alone, as a user's own would be."""
