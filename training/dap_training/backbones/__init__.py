"""Loading and conversion of pretrained backbones."""
