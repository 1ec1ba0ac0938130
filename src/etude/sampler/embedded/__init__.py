"""The sampler that shares the learner's weights."""
