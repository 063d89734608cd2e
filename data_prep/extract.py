"""The same as `sgg extract`; see --help."""

from sgg_jax import cli

if __name__ == "__main__":
    raise SystemExit(cli.run("extract"))
