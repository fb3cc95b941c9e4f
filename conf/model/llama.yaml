name: llama
activation: silu
gated: true
bias: false
tied: false
