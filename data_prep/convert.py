"""The same as `sgg convert`; see --help."""

from sgg_jax import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("convert"))
