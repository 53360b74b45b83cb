"""Many runs of one problem: searches over settings, mapped with `vmap`, and their ranking."""
