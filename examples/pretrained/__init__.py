"""Quantises a published model, fine-tunes it by distillation, and deploys it."""
