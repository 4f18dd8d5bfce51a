"""Inference: `predictor` runs a trained network on samples, in PyTorch or in ONNX Runtime.

Only `torch_backend` and `export` need torch.
"""
