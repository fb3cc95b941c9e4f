_target_: hydra_plugins.lockstep.GridSweeper
params: null
