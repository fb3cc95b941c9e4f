_target_: hydra_plugins.lockstep.PointLauncher
