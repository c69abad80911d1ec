"""Values and gradients of a policy's expected reward: sampled, relaxed and exact."""
