# Found by rampup scale.
# The target of 0.3 was reached: test hr@10 0.4667, at worst 0.4020 over 3 fresh seeds, in 0.15 s against 1.7 s estimated for the prototype's whole run (an estimated 11.6 times faster).
format: 2
optimizer: adam
lr: 0.00141
batch_size: 128
epochs: 0.223
momentum: 0.0
betas: [0.81, 0.999]
eps: 1e-08
weight_decay: 0.0
trust: 0.001
clip_norm: null
lr_scaling: none
base_batch_size: null
warmup: 0.3
decay: linear
grow_batch: 1
precision: fp32
fused: true
sparse: false
compile: false
cuda_graphs: false
micro_batch_size: null
batch_norm: synced
devices: 1
nodes: 1
strategy: ddp
threads: 1
workers: 0
eval_every: 0.25
target: null
patience: null
max_steps: null
checkpoint_seconds: 600.0
stall_seconds: 600.0
