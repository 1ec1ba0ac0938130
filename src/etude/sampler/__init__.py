"""Token generation: the protocol, and the samplers behind it."""
