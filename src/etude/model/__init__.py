"""The model on its device, shared by the sampler and the learner."""
