import jax

# Eight CPU devices stand in for eight GPUs. This must come before JAX's first use.
jax.config.update("jax_num_cpu_devices", 8)
