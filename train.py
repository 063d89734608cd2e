"""The same as `sgg train`; see --help."""

from sgg_jax import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("train"))
