"""Every stored or exported name that corresponds to a Python identifier, as `Python name: stored name`.

The stored names are permanent. To rename an identifier, change its key here and leave the value.
"""

CHECKPOINT_FIELDS = {
    "image_count": "images",
    "view_count": "views",
    "validation_image_count": "validation_images",
    "generator_threshold": "unsure_up_to",
}

CHECKPOINT_TENSORS = {
    "counts": "key.counts",
    "means": "key.means",
    "scatter": "key.scatter",
    "head_weight": "head.weight",
    "head_bias": "head.bias",
    "adapted_head_weight": "second_head.weight",
    "adapted_head_bias": "second_head.bias",
    "calibration_queries": "probes.queries",
    "calibration_labels": "probes.labels",
    "calibration_likelihoods": "probes.likelihoods",
    # From format 2.
    "calibration_predictions": "probes.predictions",
    "calibration_confidences": "probes.confidences",
    "calibration_exit_queries": "probes.exit_queries",
    "exit_means": "exits.means",
    "exit_scatters": "exits.scatters",
}
CHECKPOINT_GENERATOR_PREFIX = "generator."

# Parameters of the modules in `dap_serve.model.generator`. The stored names are also graph input names.
GENERATOR_TENSORS = {
    "mlp": "mlp",
    "key_scale": "key_scale",
    "key_shift": "key_shift",
    "value_scale": "value_scale",
    "value_shift": "value_shift",
    # The paper recipe's.
    "mlp_bias": "mlp_bias",
    "prompts_enabled": "shown",
    "prompt_scale": "prompt_scale",
    "prompt_shift": "prompt_shift",
    "embedding": "embedding",
    "psi": "psi",
    "norm_scale": "norm_scale",
    "norm_shift": "norm_shift",
}

BASE_FILES = {"weights": "weights.safetensors", "generator": "generator.safetensors"}

FORMAT1_BASE_FILES = {
    "fp32": "query-fp32.onnx",
    "fp16": "query-fp16.onnx",
    "int8": "query-int8.onnx",
    "generator": "generator.npz",
    # Superseded by `dap_serve.decision`; they remain part of the base's id.
    "zoom": "closer.onnx",
    "match": "match.onnx",
    "score": "answer.onnx",
}

# A format-1 base stores its weights as the initializers of its fp32 graph. Each dotted component of an
# initializer's name, after the prefix, is an attribute of `Vit`, of `Block` or of `PaperGenerator`.
FORMAT1_WEIGHT_PREFIX = "module.vit."
FORMAT1_WEIGHTS = {
    "pixel_mean": "pixel_mean",
    "patch_embedding": "embed",
    "position_embedding": "positions",
    "blocks": "blocks",
    "q_proj": "q",
    "k_proj": "k",
    "v_proj": "v",
    "out_proj": "project",
    "fc1": "expand",
    "fc2": "contract",
    "final_proj": "final",
    "generator": "generator",
    "rotation": "rotation",
    "fixed_matrix": "fixed",
}

# A stage graph takes the image, or else the state that the previous stage returned.
GRAPH_IMAGE = "image"
GRAPH_QUERY = "query"
GRAPH_STATE_INPUTS = ("tokens", "pooled")
GRAPH_STATE_OUTPUTS = ("next_tokens", "next_pooled")
