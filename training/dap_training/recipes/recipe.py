"""The interface of a training recipe, and the registry of recipes."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from dap_serve.decision.statistics import ClassStatistics
from dap_serve.errors import InvalidInputError
from dap_serve.formats.architecture import RecipeName
from dap_serve.formats.base import Base, Tensors
from dap_serve.formats.checkpoint import Head
from dap_training.data.dataset import Dataset
from dap_training.data.encoder import Encoder

if TYPE_CHECKING:
    from dap_serve.model.vit import Vit
    from dap_training.recipes.trainer import Trainer

RECIPES: dict[RecipeName, str] = {
    "default": "dap_training.recipes.default:DefaultRecipe",
    "paper": "dap_training.recipes.paper:PaperRecipe",
}


@dataclass(frozen=True)
class AdaptedPass:
    generator: Tensors
    head: Head
    threshold: float  # the first head's confidence up to which the pass runs
    weight: float  # of its probabilities, against those before it


@dataclass(frozen=True)
class RecipeResult:
    """The probabilities [V, L] are of the validation images, from heads fitted without them."""

    queries: np.ndarray  # [n, views, D]
    statistics: ClassStatistics
    head: Head
    first_pass_probabilities: np.ndarray
    served_probabilities: np.ndarray
    generator_note: str  # whether the task has a generator, and why
    adapted_pass: AdaptedPass | None = None


class Recipe(Protocol):
    """Its constructor takes the training options that it supports, such as `quick` or `epochs`."""

    default_size: int
    options: tuple[str, ...]  # that apply to this recipe alone
    requires_base_images: bool

    def get_architecture_defaults(self) -> dict[str, Any]: ...

    def train_base_generator(
        self, vit: Vit, dataset: Dataset, encoder: Encoder, trainer: Trainer
    ) -> Tensors | None:
        """Return the trained generator, or None to keep the initial one."""

    def train_task(
        self, base: Base, dataset: Dataset, queries: np.ndarray, encoder: Encoder, trainer: Trainer
    ) -> RecipeResult:
        """`queries` [n, D] are those of the base generator."""


def create_recipe(name: RecipeName, **options: Any) -> Recipe:
    """Return the recipe `name`. Raise InvalidInputError for a set option that it does not support."""
    if name not in RECIPES:
        raise InvalidInputError(f"recipe is {name!r}, but must be one of {', '.join(RECIPES)}.")
    recipe_class, options = (
        pkgutil.resolve_name(RECIPES[name]),
        {key: value for key, value in options.items() if value},
    )
    if unsupported := [key for key in options if key not in recipe_class.options]:
        raise InvalidInputError(f"--{unsupported[0].replace('_', '-')} does not apply to the {name} recipe.")
    return recipe_class(**options)
