"""`task=plan`: ranking a cluster's layouts without running any.

layouts         lists the legal configs; the only module here that doesn't import torch
model_profile   builds the model on the meta device, and has `tracing` run each kind of layer
state           runs the real buckets and optimizer, for what they hold and send
estimate        adds those up over the pipeline's schedule, into memory, traffic and time
report          ranks the estimates, and writes them as text
"""
