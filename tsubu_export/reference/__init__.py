"""The model card in plain PyTorch: what every exported stage is measured against."""
