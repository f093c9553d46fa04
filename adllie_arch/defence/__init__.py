"""The defence: a noise predictor, and DA-MoE blocks that attach to a backbone at its declared sites."""
