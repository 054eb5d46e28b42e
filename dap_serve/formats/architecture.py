"""The configuration of a base's model and preprocessing, and the properties of each recipe."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

DEFAULT_BACKBONE = "vit_base_patch16_224.augreg_in21k"
MAX_EXIT_COUNT = 4
MIN_COMPUTE_BOUND_TOKENS = 16

RecipeName = Literal["default", "paper"]
PaperVariant = Literal["main", "per-image"]
Ablation = Literal["no-norm", "no-transpose", "no-mlp", "no-conditioning"]


@dataclass(frozen=True)
class RecipeTraits:
    """How the tasks of a recipe are served. `dap_training.recipes` defines how they are trained."""

    pools_patch_tokens: bool  # the query includes the mean patch token, which also gives early exits
    whitens_queries: bool  # otherwise the task is the one with the highest plain cosine
    shares_head: bool  # every image takes an adapted pass, and one head covers the labels of all tasks


RECIPE_TRAITS: dict[RecipeName, RecipeTraits] = {
    "default": RecipeTraits(pools_patch_tokens=True, whitens_queries=True, shares_head=False),
    "paper": RecipeTraits(pools_patch_tokens=False, whitens_queries=False, shares_head=True),
}


class Architecture(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """All that is needed to build the model and to preprocess an image. The field names are stored."""

    backbone: str
    size: PositiveInt  # of the square input, in pixels
    patch: PositiveInt  # patch size, in pixels
    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    hidden: PositiveInt  # width of the MLP
    recipe: RecipeName = "default"
    prompts: PositiveInt = 10  # per layer
    ablation: Ablation | None = None
    # From base format 2. The defaults describe format 1, which folds `mean` and `std` into its weights.
    paper_variant: PaperVariant | None = None
    registers: NonNegativeInt = 0
    pre_norm: bool = False  # a layer norm before the first block
    norm_epsilon: PositiveFloat = 1e-6
    activation: Literal["gelu", "quick_gelu"] = "gelu"
    mean: tuple[float, float, float] | None = None  # per channel, of pixels in [0, 1]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    pixel_range: tuple[float, float] | None = None  # black and white levels of images with over 8 bits
    token_pruning: float = Field(0, ge=0, lt=1)  # the fraction of patch tokens that a pruning layer drops

    @model_validator(mode="after")
    def _validate_pixel_range(self) -> Self:
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError(f"pixel_range is {self.pixel_range}, but LOW must be below HIGH")
        return self

    @property
    def traits(self) -> RecipeTraits:
        return RECIPE_TRAITS[self.recipe]

    @property
    def prefix_token_count(self) -> int:
        return 1 + self.registers

    @property
    def token_count(self) -> int:
        return (self.size // self.patch) ** 2 + self.prefix_token_count

    @property
    def is_memory_bound(self) -> bool:
        """Whether one image has too few tokens to amortize reading the weights, so a CPU needs batches."""
        return self.token_count < MIN_COMPUTE_BOUND_TOKENS

    @property
    def query_width(self) -> int:
        return 2 * self.width if self.traits.pools_patch_tokens else self.width

    @property
    def pooled_depths(self) -> range:
        """The numbers of layers after which the mean patch token is added to the query."""
        return range(self.depth // 3, self.depth, 2) if self.traits.pools_patch_tokens else range(0)

    @cached_property
    def exit_depths(self) -> list[int]:
        """The numbers of layers after which an image can exit early."""
        depths = [depth for depth in self.pooled_depths if depth > 0]
        return depths[:: math.ceil(len(depths) / MAX_EXIT_COUNT) or 1]

    @cached_property
    def pruned_patch_counts(self) -> dict[int, int]:
        """The number of patch tokens that each pruning layer keeps: every second one of the last third."""
        count, counts = self.token_count - self.prefix_token_count, {}
        for layer in reversed(range(self.depth - 2, max(2 * self.depth // 3 - 2, 0), -2)):
            if dropped_count := int(count * self.token_pruning):
                counts[layer] = count = count - dropped_count
        return counts

    def __str__(self) -> str:
        return f"{self.backbone} at {self.size} px"
