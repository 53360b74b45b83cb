"""Many runs of one problem: grids of settings, mapped with `vmap`, and their ranking."""
