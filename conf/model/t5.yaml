name: t5
activation: relu
bias: false
norm_eps: 1.0e-6
